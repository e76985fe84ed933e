"""Folds a scale and a shift per channel into the convolution before them.

That is an inference BatchNormalization. The folded kernel depends on weights alone, so it is computed once.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.rewrite.transform import Rule, only_user


def fold_affine(graph: Graph) -> Rule:
    # For old values that are a convolution plus a shift: the new convolution, and the shift.
    chains: dict[Value, tuple[Value, Value | None]] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        op, result = node.op, node.outputs[0]
        if isinstance(op, core.Conv) or (isinstance(op, core.ConvTranspose) and op.groups == 1):
            if operands[1].node.varies or result.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
                return None
            chains[result] = core.apply(op, *operands), None
        elif op in (core.Binary("add"), core.Binary("mul")):
            side = int(node.inputs[0] not in chains)
            vector = _per_channel(operands[1 - side])
            if node.inputs[side] not in chains or not only_user(graph, node.inputs[side]) or vector is None:
                return None
            conv, shift = chains[node.inputs[side]]
            if op == core.Binary("add"):
                chains[result] = conv, vector if shift is None else shift + vector
            else:
                x, kernel = conv.node.inputs
                chains[result] = (
                    core.apply(conv.op, x, kernel * vector),
                    None if shift is None else shift * vector,
                )
        else:
            return None
        conv, shift = chains[result]
        return conv if shift is None else conv + shift

    return rule


def _per_channel(x: Value) -> Value | None:
    """The vector that `x` repeats along all axes but the last, if it is made of weights."""
    if not isinstance(x.op, core.Broadcast) or x.node.varies:
        return None
    (source,) = x.node.inputs
    if any(size != 1 and axis != x.rank - 1 for size, axis in zip(source.shape, x.op.axes, strict=True)):
        return None
    return core.flatten(source)
