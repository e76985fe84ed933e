"""Moves each transpose past its users, until it meets its inverse.

Convolutions are channels-last and ONNX is channels-first, so each one expands with a transpose on
both sides. After this rewrite a whole network stays channels-last, and copies only at its ends.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import TypeVar

from onnx2jax import core
from onnx2jax.core import Node, Shape, Value
from onnx2jax.rewrite.rules import Site

_T = TypeVar("_T")
Perm = tuple[int, ...]  # for each axis of the transposed tensor, where it is stored


def sink_transposes(node: Node, site: Site) -> Value | None:
    if core.Transpose not in [type(x.op) for x in (*node.outputs, *node.inputs)]:
        return None
    match node:
        case Node(core.Transpose(perm), (x,)):
            y = _transposed(x, perm)
            return None if (y.op, y.inputs) == (node.op, node.inputs) else y
        case Node(core.Elementwise() | core.Concat() as op, operands) if shared := _shared_layout(operands):
            op = replace(op, axis=shared[op.axis]) if isinstance(op, core.Concat) else op
            return core.transpose(
                core.apply(op, *(_transposed(x, _inverse(shared)) for x in operands)), shared
            )
        case Node(op, (Value(core.Transpose(perm), (x,)), *rest)):
            return _past_one(op, x, perm, rest)
    return None


def _past_one(op: core.Op, x: Value, perm: Perm, rest: Sequence[Value]) -> Value | None:
    """Rewrites `op` on the transpose of `x` as the transpose of an op on `x`, if there is a rule for it."""

    def stored(items: Sequence[_T]) -> tuple[_T, ...]:
        return tuple(items[axis] for axis in _inverse(perm))

    match op:
        case core.Reshape(shape):
            return _reshaped(x, perm, shape)
        case core.Reduce(name, axes):
            return core.transpose(core.reduce(name, x, [perm[axis] for axis in axes]), _dropped(perm, axes))
        case core.ArgReduce(name, axis):
            return core.transpose(core.apply(core.ArgReduce(name, perm[axis]), x), _dropped(perm, [axis]))
        case core.Softmax(axis) if axis == x.rank - 1 != perm[axis]:
            return None  # a softmax is fast only along the last axis
        case core.Softmax() | core.Cumulative() | core.DynamicSlice():
            op = replace(op, axis=perm[op.axis])
        case core.Gather(axis, batch=0) if len(rest) == 1 and rest[0].rank == 1:
            op = replace(op, axis=perm[axis])
        case core.Broadcast(shape, axes) if len(shape) == x.rank and x.node.varies:
            op = core.Broadcast(stored(shape), axes)
        case core.Slice(starts, sizes, steps):
            op = core.Slice(stored(starts), stored(sizes), stored(steps))
        case core.Reverse(axes):
            op = core.Reverse(tuple(perm[axis] for axis in axes))
        case core.Pad(pads):
            op = core.Pad(stored(pads))
        case core.ReduceWindow(name, window, strides, dilations, pads):
            op = core.ReduceWindow(name, stored(window), stored(strides), stored(dilations), stored(pads))
        case _:
            return None
    return core.transpose(core.apply(op, x, *rest), perm)


def _inverse(perm: Sequence[int]) -> Perm:
    return tuple(sorted(range(len(perm)), key=perm.__getitem__))


def _dropped(perm: Perm, axes: Sequence[int]) -> Perm:
    return _inverse(_inverse(core.without(perm, axes)))


def _transposed(x: Value, perm: Perm) -> Value:
    """Transposes `x`, without a copy where it can merge with an earlier transpose or redo a broadcast."""
    source = x.inputs[0] if x.inputs else x
    if isinstance(x.op, core.Transpose):
        return _transposed(source, tuple(x.op.perm[axis] for axis in perm))
    if isinstance(x.op, core.Broadcast) and perm != tuple(range(x.rank)):
        places = [perm.index(axis) for axis in x.op.axes]
        return core.broadcast_to(
            _transposed(source, _inverse(places)), [x.shape[axis] for axis in perm], sorted(places)
        )
    if sum(size != 1 for size in x.shape) <= 1 and not x.node.varies:
        return core.reshape(x, [x.shape[axis] for axis in perm])
    return core.transpose(x, perm)


def _shared_layout(operands: Sequence[Value]) -> Perm | None:
    """The transpose that most elements of the operands come through, or None if most come through none.

    On a tie the newest operand decides, since it comes from the last product.
    """

    def source(x: Value) -> Value:
        return x.inputs[0] if isinstance(x.op, core.Transpose) else x

    full = [x for x in operands if not isinstance(source(x).op, core.Broadcast)] or operands
    votes: Counter[Perm | None] = Counter()
    for x in sorted([x for x in full if x.node.varies] or full, key=lambda x: -source(x).node.serial):
        votes[x.op.perm if isinstance(x.op, core.Transpose) else None] += prod(
            n for n in x.shape if isinstance(n, int)
        )
    return max(votes, key=votes.__getitem__)


def _reshaped(x: Value, perm: Perm, shape: Shape) -> Value | None:
    """Rewrites a reshape of the transpose of `x` as the transpose of a reshape of `x`.

    Returns None unless the axes that merge are neighbours in storage too.
    """
    old = [(perm[axis], x.shape[perm[axis]]) for axis in range(x.rank) if x.shape[perm[axis]] != 1]
    order = sorted(place for place, _ in old)
    places: list[int] = []  # for each new axis, where its block is stored
    have: core.Size = 1
    want: core.Size = 1
    place = last = -1
    if 0 in shape:
        return None
    for size in shape:
        want = want * size
        while have != want and (have == 1 or have // want * want != have):
            if not old or (have != 1 and order.index(old[0][0]) != order.index(last) + 1):
                return None
            last, factor = old.pop(0)
            place, have = last if have == 1 else place, have * factor
        places.append(place)
        if have == want:
            have = want = 1
    if old:
        return None
    storage = sorted(range(len(shape)), key=places.__getitem__)
    return core.transpose(core.reshape(x, [shape[axis] for axis in storage]), _inverse(storage))
