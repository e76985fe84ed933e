"""The kinds of op that the passes on 16-bit floats tell apart."""

from onnx2jax import core
from onnx2jax.core import Op

PRODUCTS = core.Dot | core.PackedDot | core.Conv | core.ConvTranspose
MOVES = (
    core.Reshape | core.Transpose | core.Broadcast | core.Slice | core.Reverse | core.Concat | core.Pad
    | core.Gather | core.DynamicSlice | core.DynamicUpdate | core.Select | core.Barrier
)  # fmt: skip


def only_picks(op: Op) -> bool:
    """True if the op only copies elements of its operands, so that rounding may come before or after it."""
    match op:
        case core.Scatter(mode="set") | core.ReduceWindow("max") | core.Unary("stop_gradient"):
            return True
    return isinstance(op, MOVES)
