"""Constant and Identity. The reader has already made weights of the large Constants."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Item, Value, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.ops.registry import operator


@operator("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
    value_string: str | None = None,
    value_strings: Sequence[str] | None = None,
) -> Value:
    forms = {
        None: (value, sparse_value),
        dtypes.FLOAT32: (value_float, value_floats),
        dtypes.INT64: (value_int, value_ints),
        dtypes.STRING: (value_string, value_strings),
    }
    given = [(x, dtype) for dtype, values in forms.items() for x in values if x is not None]
    if len(given) != 1:
        raise InvalidModelError(f"it must have exactly one value attribute, not {len(given)}")
    return core.constant(*given[0])


@operator("Identity")
def identity(x: Item | core.Tail) -> Item:
    return x
