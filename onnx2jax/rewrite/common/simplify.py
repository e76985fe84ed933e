"""Merges chains of moves, and computes each expression once.

XLA would do both, but doing it first shortens tracing and lets the other rewrites see their patterns.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Broadcast, Node, Reshape, Transpose, Value
from onnx2jax.rewrite.rules import Site


def simplify(node: Node, site: Site) -> Sequence[Value] | None:
    match node:
        case Node(Reshape(shape), (Value(Reshape(), (x,)),)):
            y = core.reshape(x, shape)
        case Node(Reshape(shape), (Value(Transpose(perm), (x,)),)) if _only_moves_ones(x, perm):
            y = core.reshape(x, shape)
        case Node(Transpose(outer), (Value(Transpose(inner), (x,)),)):
            y = core.transpose(x, [inner[axis] for axis in outer])
        case Node(Broadcast(shape, outer), (Value(Broadcast(_, inner), (x,)),)):
            y = core.broadcast_to(x, shape, [outer[axis] for axis in inner])
        case _:
            first = site.memo.setdefault((node.op, node.inputs), node.outputs)
            return None if first is node.outputs else first
    return [y] if y is x else site.memo.setdefault((y.op, y.inputs), [y])


def _only_moves_ones(x: Value, perm: Sequence[int]) -> bool:
    moved = [axis for axis in perm if x.shape[axis] != 1]
    return moved == sorted(moved)
