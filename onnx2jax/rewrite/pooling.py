"""A small sliding reduction as an elementwise one over shifted slices, which XLA vectorises."""

from functools import reduce

from onnx2jax import core
from onnx2jax.core import ReduceWindow, Value, dtypes
from onnx2jax.rewrite.windows import taps


def shifted_slices(op: ReduceWindow, x: Value, shape: core.Shape) -> Value:
    dtype = x.dtype
    x = core.widen(x) if dtypes.is_float(dtype) and op.name == "sum" else x
    padded = core.stored(core.pad(x, op.pads, core.identity_of(op.name, x.dtype)))
    views = taps(padded, op.window, op.strides, op.dilations, shape)
    return core.convert(reduce(_first_greatest if op.name == "max" else Value.__add__, views), dtype)


def _first_greatest(a: Value, b: Value) -> Value:
    """Unlike a maximum, it gives the whole gradient to the first of equals, as the plain form does."""
    return core.where((a >= b) | core.is_nan(a), a, b)
