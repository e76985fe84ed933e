"""Merges chains of moves, and computes each expression once.

XLA would do both, but doing it first shortens tracing and lets the other rewrites see their patterns.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Value
from onnx2jax.rewrite.transform import Rule, rebuild


def simplify(graph: Graph) -> Rule:
    seen: dict[tuple[Op, tuple[Value, ...]], Sequence[Value]] = {}

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        merged = _merged(node.op, operands)
        if merged is not None:
            is_move = len(merged.node.outputs) == 1  # if the moves cancel, it may be any result of any node
            return seen.setdefault((merged.op, merged.node.inputs), [merged]) if is_move else [merged]
        key = (node.op, tuple(operands))
        if key not in seen:
            seen[key] = rebuild(node, operands, simplify)
        return seen[key]

    return rule


def _merged(op: Op, operands: Sequence[Value]) -> Value | None:
    if len(operands) != 1:
        return None
    (x,) = operands
    match op, x.op:
        case core.Reshape(shape), core.Reshape():
            return core.reshape(x.node.inputs[0], shape)
        case core.Reshape(shape), core.Transpose(perm) if _keeps_order(x, perm):
            return core.reshape(x.node.inputs[0], shape)
        case core.Transpose(outer), core.Transpose(inner):
            return core.transpose(x.node.inputs[0], [inner[axis] for axis in outer])
        case core.Broadcast(shape, outer), core.Broadcast(_, inner):
            return core.broadcast_to(x.node.inputs[0], shape, [outer[axis] for axis in inner])
    return None


def _keeps_order(transposed: Value, perm: Sequence[int]) -> bool:
    """Whether only axes of size 1 move."""
    moved = [axis for axis, size in zip(perm, transposed.shape, strict=True) if size != 1]
    return moved == sorted(moved)
