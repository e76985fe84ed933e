"""Regular expressions, which ONNX specifies in the syntax of the RE2 library."""

from collections.abc import Iterator

import re2

from onnx2jax.core import InvalidModelError, UnsupportedError


class Regex:
    """A compiled pattern.

    RE2 is given UTF-8 bytes. Given a str, it would encode the whole text again for every token.
    """

    def __init__(self, pattern: str) -> None:
        options = re2.Options()
        options.longest_match, options.never_capture, options.log_errors = True, True, False
        self._pattern = pattern
        try:
            self._compiled = re2.compile(_encode(pattern), options)
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            if "too large" in reason:
                raise UnsupportedError(f"the pattern {pattern!r} is too large for RE2") from None
            raise InvalidModelError(f"{pattern!r} is not valid RE2 syntax: {reason}") from None

    def matches(self, text: str) -> bool:
        """Whether the whole text matches."""
        return self._compiled.fullmatch(_encode(text)) is not None

    def spans(self, text: str, min_length: int = 0) -> Iterator[tuple[int, int]]:
        """The start and end of each match of at least `min_length` characters, from the left.

        Matches do not overlap. Of those that start at one place, the longest is taken.
        """
        data = _encode(text)
        position = 0  # in bytes, like the two ends of a match
        counted_bytes = start = 0  # where the last match began, in bytes and in characters
        while position <= len(data) and (found := self._compiled.search(data, position)):
            first, last = found.span()
            position = first + 1
            if _is_inside_character(data, first):  # \B holds between the bytes of a character
                continue
            if _is_inside_character(data, last):
                raise UnsupportedError(rf"the \C in {self._pattern!r} ends a token inside a character")
            start, counted_bytes = start + _characters(data[counted_bytes:first]), first
            if (length := _characters(data[first:last])) >= min_length:
                yield start, start + length
                position = max(position, last)


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _characters(data: bytes) -> int:
    return len(data.decode(errors="surrogatepass"))


def _is_inside_character(data: bytes, position: int) -> bool:
    """True if this byte continues a character of UTF-8, which it does if it begins with the bits 10."""
    return position < len(data) and data[position] >> 6 == 0b10
