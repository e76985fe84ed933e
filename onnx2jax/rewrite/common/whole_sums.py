"""Finds the convolutions whose sums must be exact where they are whole, which Winograd's method is not."""

from collections.abc import Mapping, Sequence

from onnx2jax import core
from onnx2jax.core import Node, Value, dtypes

_MAX_OPS_TO_STEP = 4


def needs_whole_sums(product: Node, users: Mapping[Value, Sequence[Node | None]]) -> bool:
    return holds_integers(product.inputs[0]) or _feeds_step(product.outputs[0], users)


def holds_integers(x: Value) -> bool:
    """Whether `x` is known to hold whole numbers, whose sums must stay exact."""
    while isinstance(x.op, core.Transpose | core.Reshape | core.Slice | core.Pad):
        x = x.inputs[0]
    match x:
        case Value(core.Convert(), (source,)):
            return not dtypes.is_float(source.dtype)
        case Value(core.Unary(name)):
            return name in ("floor", "ceil", "round", "sign")
    return False


def _feeds_step(
    y: Value, users: Mapping[Value, Sequence[Node | None]], depth: int = _MAX_OPS_TO_STEP
) -> bool:
    """Whether `y` soon reaches an op that jumps at whole numbers, and so shows if a whole sum is inexact."""
    for user in filter(None, users.get(y, ()) if depth else ()):
        match user.op:
            case core.Unary("floor" | "ceil" | "sign") | core.Compare("eq") | core.Binary("rem"):
                return True
            case core.Convert(dtype) if not dtypes.is_float(dtype):
                return True
            case (
                core.Binary("add" | "sub" | "mul" | "div")
                | core.Transpose()
                | core.Reshape()
                | core.SpareRows()
            ):
                if _feeds_step(user.outputs[0], users, depth - 1):
                    return True
    return False
