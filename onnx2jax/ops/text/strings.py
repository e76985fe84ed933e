"""The operators StringConcat, RegexFullMatch, StringSplit and StringNormalizer. They run on the host."""

from collections.abc import Callable, Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import BOOL, INT64, STRING, Array, DType
from onnx2jax.ops.registry import operator
from onnx2jax.ops.text.host_arrays import host_array, host_resized, padded
from onnx2jax.ops.text.regex import Regex


def check_strings(name: str, x: Value) -> None:
    core.check_kind(name, x.type, STRING.kind)


def _each(function: Callable[[str], object], x: Value, dtype: DType) -> Value:
    def apply(strings: Array) -> Array:
        return np.array([*map(function, strings.flat)], dtype).reshape(strings.shape)

    return host_array(apply, x, dtype, x.shape)


@operator("StringConcat", since=20)
def string_concat(x: Value, y: Value) -> Value:
    check_strings("StringConcat", x)
    check_strings("StringConcat", y)
    result = core.TensorType(STRING, core.broadcast_shapes(x.shape, y.shape))
    return core.host(lambda a, b: [np.asarray(a + b, STRING)], [x, y], [result])[0]


@operator("RegexFullMatch", since=20)
def regex_full_match(x: Value, *, pattern: str = "") -> Value:
    check_strings("RegexFullMatch", x)
    return _each(Regex(pattern).matches, x, BOOL)


@operator("StringSplit", since=20)
def string_split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> tuple[Value, Value]:
    """Splits each string into parts, and counts them. An empty string has no parts."""
    check_strings("StringSplit", x)

    def split(text: str) -> list[str]:
        return text.split(delimiter, maxsplit) if text and delimiter else text.strip().split(None, maxsplit)

    def parts(strings: Array) -> Array:
        return padded([*map(split, strings.flat)], strings.shape, "")

    return host_resized(parts, x, STRING, (*x.shape, None)), _each(lambda text: len(split(text)), x, INT64)


@operator("StringNormalizer", since=10)
def string_normalizer(
    x: Value,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    locale: str = "",
    stopwords: Sequence[str] = (),
) -> Value:
    check_strings("StringNormalizer", x)
    core.check_choice("case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))
    core.check_shape("the input", x, (1, x.shape[-1]) if x.rank > 1 else (x.size,))
    change = _case_changer(case_change_action, locale)
    if not stopwords:
        return _each(change, x, STRING)
    key = _case_changer("NONE" if is_case_sensitive else "LOWER", locale)
    dropped = frozenset(map(key, stopwords))

    def normalize(strings: Array) -> Array:
        kept = [change(text) for text in strings.flat if key(text) not in dropped]
        return np.array(kept or [""], STRING, ndmin=strings.ndim)

    return host_resized(normalize, x, STRING, (*x.shape[:-1], None))


def _case_changer(action: str, locale: str) -> Callable[[str], str]:
    """A function that changes case one character at a time, as C's towlower and towupper do: ß stays ß."""
    if action == "NONE":
        return str
    change = str.lower if action == "LOWER" else str.upper
    special = {"İ": "i"} if action == "LOWER" else {}
    if locale.lower().startswith(("tr", "az")):  # these have a dotted and a dotless i in both cases
        special |= {"I": "ı"} if action == "LOWER" else {"i": "İ"}

    def change_char(char: str) -> str:
        return special.get(char) or (change(char) if len(change(char)) == 1 else char)

    def change_text(text: str) -> str:
        is_plain = text.isascii() and not any(char in text for char in special)
        return change(text) if is_plain else "".join(map(change_char, text))

    return change_text
