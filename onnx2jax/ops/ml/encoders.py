"""The operators that map categories to other categories, or to one-hot vectors.

They are LabelEncoder, CategoryMapper and OneHotEncoder. A category is a string or a number.
"""

from collections.abc import Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, Value
from onnx2jax.core.dtypes import FLOAT32, INT64, STRING, Array
from onnx2jax.ops.attributes import check_length, check_parallel, one_of
from onnx2jax.ops.registry import ML, operator
from onnx2jax.ops.text.key_lookup import find

_UNKNOWN = "{} is not one of the categories that the model knows"


@operator("LabelEncoder", since=2, domain=ML)
def label_encoder(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Array | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: Array | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: Array | None = None,
) -> Value:
    keys = one_of(
        keys_floats=keys_floats, keys_int64s=keys_int64s, keys_strings=keys_strings, keys_tensor=keys_tensor
    )
    values = one_of(
        values_floats=values_floats,
        values_int64s=values_int64s,
        values_strings=values_strings,
        values_tensor=values_tensor,
    )
    check_parallel(keys=keys, values=values)
    plain = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    default = np.array(plain if default_tensor is None else default_tensor, values.dtype).ravel()
    check_length("default_tensor", default, 1)
    return core.gather(core.constant(np.concatenate([values, default])), [find(x, keys)], in_range=True)


@operator("CategoryMapper", domain=ML)
def category_mapper(
    x: Value,
    *,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
) -> Value:
    check_parallel(cats_strings=cats_strings, cats_int64s=cats_int64s)
    if x.dtype == STRING:
        return label_encoder(
            x, keys_strings=cats_strings, values_int64s=cats_int64s, default_int64=default_int64
        )
    return label_encoder(
        x, keys_int64s=cats_int64s, values_strings=cats_strings, default_string=default_string
    )


@operator("LabelEncoder", since=1, domain=ML)
def label_encoder_1(
    x: Value, *, classes_strings: Sequence[str] = (), default_int64: int = -1, default_string: str = "_Unused"
) -> Value:
    """The version before opset 2, which maps strings to their positions in one list, and back."""
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
    )


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: Value, *, cats_int64s: Sequence[int] = (), cats_strings: Sequence[str] = (), zeros: int = 1
) -> Value:
    """With `zeros=0` an unknown category is an error, and otherwise it gives a vector of zeros."""
    categories = one_of(cats_int64s=cats_int64s, cats_strings=cats_strings)
    if x.dtype == STRING:
        index = find(x if zeros else _known_strings(x, frozenset(cats_strings)), categories)
        return core.one_hot(index, len(categories), -1, FLOAT32)
    index = find(core.convert(x, INT64), categories)
    if not zeros:
        x = core.check(x, (index < len(categories)) & ~core.is_nan(x), _UNKNOWN)
    return core.one_hot(core.where(core.is_nan(x), len(categories), index), len(categories), -1, FLOAT32)


def _known_strings(x: Value, categories: frozenset[str]) -> Value:
    def check(strings: Array) -> list[Array]:
        if unknown := set(strings.flat) - categories:
            raise InputError(_UNKNOWN.format(repr(min(unknown))))
        return [strings]

    return core.host(check, [x], [x.type])[0]
