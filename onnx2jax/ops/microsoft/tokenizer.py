"""Splitting text into tokens, as converted scikit-learn text pipelines do. It runs on the host."""

from collections.abc import Sequence

from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import STRING, Array
from onnx2jax.ops.registry import MICROSOFT, operator
from onnx2jax.ops.text.host_arrays import host_resized, padded
from onnx2jax.ops.text.regex import Regex
from onnx2jax.ops.text.strings import check_strings

_START, _END = "\x02", "\x03"


@operator("Tokenizer", domain=MICROSOFT)
def tokenizer(
    x: Value,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Value:
    """Splits each string into the matches of `tokenexp`, or else cuts it at each separator in turn."""
    check_strings("Tokenizer", x)
    if not (separators or tokenexp):
        raise InvalidModelError("one of separators and tokenexp must be set")
    by_character = tuple(separators) == ("",) if separators else tokenexp == "."
    if mincharnum < 1 or (by_character and mincharnum > 1):
        raise InvalidModelError(
            f"mincharnum is {mincharnum}, but must be positive, and 1 for single characters"
        )
    patterns = [Regex(pattern) for pattern in separators or [tokenexp]]

    def tokens(text: str) -> list[str]:
        if by_character:
            return list(text)
        if not separators:
            return [text[start:end] for start, end in patterns[0].spans(text, mincharnum)]
        pieces = [text]
        for pattern in patterns:
            pieces = [part for piece in pieces for part in _cut(piece, pattern) if len(part) >= mincharnum]
        return pieces

    def tokenize(strings: Array) -> Array:
        rows = [*map(tokens, strings.flat)]
        if mark and any(rows):
            rows = [[_START, *row, _END] for row in rows]
        return padded(rows, strings.shape, pad_value)

    return host_resized(tokenize, x, STRING, (*x.shape, None))


def _cut(text: str, separator: Regex) -> list[str]:
    """The pieces of `text` between the matches of `separator`.

    As in ONNX Runtime, a match of no characters removes the next one.
    """
    edges = [0, *(edge for start, end in separator.spans(text) for edge in (start, max(end, start + 1)))]
    return [text[start:end] for start, end in zip(edges[::2], [*edges[1::2], len(text)], strict=True)]
