"""Regular expressions, which ONNX specifies in the syntax of the RE2 library.

RE2's own package, google-re2, is an optional dependency. If it is not installed, `regex_without_re2.py`
runs the common patterns.
"""

from collections.abc import Iterator
from typing import Protocol

from onnx2jax.core import InvalidModelError, UnsupportedError
from onnx2jax.ops.text.regex_without_re2 import PythonRegex


class Regex(Protocol):
    def matches(self, text: str) -> bool:
        """Whether the whole text matches."""

    def spans(self, text: str, min_length: int = 0) -> Iterator[tuple[int, int]]:
        """The matches of at least `min_length` characters, from the left and without overlaps.

        Of those that start at one place, the longest is taken.
        """


def compile_regex(pattern: str) -> Regex:
    return _Re2Regex(pattern) if _has_re2() else PythonRegex(pattern)


def _has_re2() -> bool:
    """Other packages also install a module named re2. Theirs have no options for the longest match."""
    try:
        import re2
    except ImportError:
        return False
    return hasattr(re2, "Options")


class _Re2Regex:
    """RE2 is given UTF-8 bytes. Given a str, it would encode the whole text again for every token."""

    def __init__(self, pattern: str) -> None:
        import re2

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
        return self._compiled.fullmatch(_encode(text)) is not None

    def spans(self, text: str, min_length: int = 0) -> Iterator[tuple[int, int]]:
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
    """In UTF-8, every byte of a character but the first begins with the bits 10."""
    return position < len(data) and data[position] >> 6 == 0b10
