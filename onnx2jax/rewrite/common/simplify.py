"""Merges chains of moves, and computes each expression once.

XLA would do both, but doing it first shortens tracing and lets the other rewrites see their patterns.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Broadcast, Node, Reshape, Transpose, Value
from onnx2jax.rewrite.rules import Site

_MOVES = Reshape, Transpose, Broadcast


def simplify(node: Node, site: Site) -> Sequence[Value] | None:
    is_chain = isinstance(node.op, _MOVES) and isinstance(node.inputs[0].op, _MOVES)
    if is_chain and (y := _merged(node)) is not None:
        return [y] if y is node.inputs[0].inputs[0] else site.memo.setdefault((y.op, y.inputs), [y])
    first = site.memo.setdefault((node.op, node.inputs), node.outputs)
    return None if first is node.outputs else first


def _merged(node: Node) -> Value | None:
    match node:
        case Node(Reshape(shape), (Value(Reshape(), (x,)),)):
            return core.reshape(x, shape)
        case Node(Reshape(shape), (Value(Transpose(perm), (x,)),)) if _only_moves_ones(x, perm):
            return core.reshape(x, shape)
        case Node(Transpose(outer), (Value(Transpose(inner), (x,)),)):
            return core.transpose(x, [inner[axis] for axis in outer])
        case Node(Broadcast(shape, outer), (Value(Broadcast(_, inner), (x,)),)):
            return core.broadcast_to(x, shape, [outer[axis] for axis in inner])
    return None


def _only_moves_ones(x: Value, perm: Sequence[int]) -> bool:
    moved = [axis for axis in perm if x.shape[axis] != 1]
    return moved == sorted(moved)
