"""Computes a small reduction as an elementwise one over slices, which XLA vectorises."""

from functools import reduce

from onnx2jax import core
from onnx2jax.core import Node, ReduceWindow, Value, dtypes
from onnx2jax.rewrite.cpu.windows import taps
from onnx2jax.rewrite.rules import Site, only_on

_MAX_TAPS = 27  # each position in the window is a term of the compiled loop
_SHORT_SUM = 4
_MANY_SUMS = 2**12


@only_on(ReduceWindow)
def pool_by_slices(node: Node, site: Site) -> Value | None:
    match node:
        case Node(ReduceWindow(name, window, strides, dilations, pads), (x,)) if (
            core.product(window) <= _MAX_TAPS
        ):
            if 0 in x.shape or 0 in (shape := node.outputs[0].shape):
                return None
            wide = core.widen(x) if dtypes.is_float(x.dtype) and name == "sum" else x
            padded = core.stored(core.pad(wide, pads, core.identity_of(name, wide.dtype)))
            views = taps(padded, window, strides, dilations, shape)
            return core.convert(reduce(_first_greatest if name == "max" else Value.__add__, views), x.dtype)
    return None


@only_on(core.Reduce)
def short_sums(node: Node, site: Site) -> Value | None:
    """Adds up a few branches or experts as slices, since XLA's reduction takes several times as long."""
    match node:
        case Node(core.Reduce("sum", (axis,)), (x,)) if x.dtype == dtypes.FLOAT32 and node.varies:
            if x.shape[axis] in range(2, _SHORT_SUM + 1) and core.at_most(_MANY_SUMS, node.outputs[0].size):
                return reduce(Value.__add__, core.unstack(core.moveaxis(x, axis, 0)))
    return None


def _first_greatest(a: Value, b: Value) -> Value:
    """A maximum that gives the whole gradient to the first of equals, as the plain form of a pool does."""
    return core.where((a >= b) | core.is_nan(a), a, b)
