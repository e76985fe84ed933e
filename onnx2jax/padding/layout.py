"""Padding rules for the ops that make or move elements, or treat each on its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from math import prod
from operator import mul

from onnx2jax import core
from onnx2jax.core import Node, Shape, Value
from onnx2jax.padding.padder import Padder, Part, Results, fitted, fitted_axis, rule


@rule.register
def _elementwise(op: core.Elementwise | core.Barrier, p: Padder, node: Node, *operands: Part) -> Results:
    return core.apply(op, *(p.fit(x.data, node.outputs[0].shape) for x in operands))


@rule.register
def _transpose(op: core.Transpose, p: Padder, node: Node, x: Part) -> Results:
    return core.apply(op, x.data)


@rule.register
def _constant(op: core.Constant, p: Padder, node: Node) -> Results:
    elements = [
        core.convert(p.size(x), op.dtype) if isinstance(x, core.Dim) else core.constant(x, op.dtype)
        for x in op.value.flat
    ]
    return core.reshape(core.stack(elements), op.value.shape) if op.value.ndim else elements[0]


@rule.register
def _iota(op: core.Iota, p: Padder, node: Node) -> Results:
    return core.iota(p.bounds.stored((op.size,))[0], op.dtype)


@rule.register
def _random(op: core.Random, p: Padder, node: Node, key: Part) -> Results:
    """Pads a Random so that a number depends on the key and its real flat position, not on the bounds."""
    flat = core.apply(replace(op, shape=(prod(p.bounds.stored(op.shape)),)), key.data)
    return _reshaped(p, Part(flat, (core.product(op.shape),)), op.shape)


@rule.register
def _broadcast(op: core.Broadcast, p: Padder, node: Node, x: Part) -> Results:
    y, stored = x.data, p.bounds.stored(op.shape)
    for i, (have, axis) in enumerate(zip(x.shape, op.axes, strict=True)):
        low, high = p.bounds.range(have)
        if low == high == 1:
            continue
        first, y = fitted_axis(y, i, 1), fitted_axis(y, i, stored[axis])
        if low <= 1 <= high and not p.bounds.same(have, op.shape[axis]):  # it is stretched only if it is 1
            y = core.where(core.equal(p.size(have), 1), first, y)
    return core.broadcast_to(y, stored, op.axes)


@rule.register
def _slice(op: core.Slice, p: Padder, node: Node, x: Part) -> Results:
    y, sizes, starts = x.data, p.bounds.stored(op.sizes), []
    if 0 in sizes:
        return core.full(sizes, 0, y.dtype)
    for axis, (start, size, step) in enumerate(zip(op.starts, sizes, op.steps, strict=True)):
        (low, high), span = p.bounds.range(start), (size - 1) * step + 1
        is_plain = 0 <= low == high <= y.shape[axis] - span
        y = y if is_plain else p.shifted(y, axis, start, span)
        starts.append(low if is_plain else 0)
    return y if y.shape == sizes else core.apply(core.Slice(tuple(starts), sizes, op.steps), y)


@rule.register
def _reverse(op: core.Reverse, p: Padder, node: Node, x: Part) -> Results:
    y = core.apply(op, x.data)
    for axis in op.axes:
        y = p.shifted(y, axis, y.shape[axis] - x.shape[axis], int(y.shape[axis]))
    return y


@rule.register
def _concat(op: core.Concat, p: Padder, node: Node, *operands: Part) -> Results:
    """Pads a Concat by writing each operand where the real part of the one before it ends."""
    axis, stored = op.axis, p.bounds.stored(node.outputs[0].shape)
    parts = [fitted(x.data, core.replaced(stored, axis, x.data.shape[axis])) for x in operands]
    starts = list(accumulate((x.shape[axis] for x in operands[:-1]), initial=0))
    fixed = next((i for i, start in enumerate(starts) if p.bounds.varies(start)), len(starts))
    room = max(p.bounds.range(start)[1] + x.shape[axis] for start, x in zip(starts, parts, strict=True))
    buffer = p.memo.get(("buffer", parts[0])) if fixed == 1 < len(parts) else None
    y = core.concat(parts[:fixed], axis) if buffer is None else buffer
    y = fitted(y, core.replaced(stored, axis, room))
    for start, part in zip(starts[fixed:], parts[fixed:], strict=True):
        y = core.dynamic_update(y, axis, p.size(start), part)
    return y if buffer is None else core.stored(y)  # or XLA may update a copy for each user


@rule.register
def _pad(op: core.Pad, p: Padder, node: Node, x: Part, value: Part) -> Results:
    return surrounded(p, x, op.pads, value.data)


def surrounded(p: Padder, x: Part, pads: Sequence[tuple[core.Size, core.Size]], fill: Value | float) -> Value:
    """`x` padded with `fill`. The stored result may have anything in its own padding."""
    y = p.filled(x, [axis for axis, (_, after) in enumerate(pads) if p.bounds.range(after)[1] > 0], fill)
    for axis, (size, (before, after)) in enumerate(zip(x.shape, pads, strict=True)):
        y = p.shifted(y, axis, -before, p.bounds.stored((before + size + after,))[0], fill)
    return y


@rule.register
def _reshape(op: core.Reshape, p: Padder, node: Node, x: Part) -> Results:
    return _reshaped(p, x, op.shape)


def _reshaped(p: Padder, x: Part, shape: Shape) -> Value:
    """Reshapes a padded tensor, one run of axes at a time, since each run splits or merges on its own."""
    if 0 in (stored := p.bounds.stored(shape)) or 0 in x.data.shape:
        return core.full(stored, 0, x.data.dtype)
    kept = [i for i, size in enumerate(x.shape) if p.bounds.range(size) != (1, 1)]
    old, new = [x.shape[i] for i in kept], [size for size in shape if p.bounds.range(size) != (1, 1)]
    y, axis = core.reshape(x.data, [x.data.shape[i] for i in kept]), 0
    for before, after in _runs(p, old, new):
        y = _regrouped(p, y, axis, before, after)
        axis += len(after)
    return core.reshape(y, stored)


def _runs(p: Padder, old: list[core.Size], new: list[core.Size]) -> Iterator[tuple[Shape, Shape]]:
    """Cuts both shapes into the shortest pairs of runs of axes that have equal products.

    If no further cut is found, the remaining axes form the last pair, whose products the guards make equal.
    """
    while old or new:
        products = [list(enumerate(accumulate(sizes, mul), start=1)) for sizes in (old, new)]
        ends = ((i, j) for i, a in products[0] for j, b in products[1] if p.bounds.same(a, b))
        i, j = next(ends, (len(old), len(new)))
        yield tuple(old[:i]), tuple(new[:j])
        old, new = old[i:], new[j:]


def _regrouped(p: Padder, x: Value, axis: int, old: Shape, new: Shape) -> Value:
    """Reshapes the run of axes that begins at `axis`, from the real sizes `old` to `new`.

    Padding on the run's outermost axis lies at its end, so a plain reshape will do. Padding on any other axis
    leaves gaps, which a gather closes.
    """
    end, stored = axis + len(old), p.bounds.stored(new)
    spans = core.static(x.shape[axis:end])
    flat = core.reshape(x, (*x.shape[:axis], prod(spans), *x.shape[end:]))
    if any(map(p.bounds.varies, (*old[1:], *new[1:]))):
        position = core.constant(0, core.dtypes.INT64)
        for size, span in zip(new, stored, strict=True):  # each element's flat position in the real run
            position = core.unsqueeze(position, -1) * p.size(size) + core.iota(span)
        index, stride = position * 0, 1
        for size, span in zip(old[:0:-1], spans[:0:-1], strict=True):  # then its index in the stored run
            count = core.maximum(p.size(size), 1)
            index, position = index + core.binary("rem", position, count) * stride, position / count
            stride *= span
        index = core.clip(index + position * stride, 0, prod(spans) - 1)
        return core.gather(flat, [index], axis, in_range=True)
    y = fitted_axis(flat, axis, prod(stored))
    return x if spans == stored else core.reshape(y, (*x.shape[:axis], *stored, *x.shape[end:]))


@rule.register
def _composite(op: core.Composite, p: Padder, node: Node, *operands: Part) -> Results:
    """Replaces a composite with its padded body, in which the recogniser will find it again."""
    return (
        p.inside(dict(zip(op.body.inputs, (x.data for x in operands), strict=True)))
        .part(op.body.outputs[0])
        .data
    )
