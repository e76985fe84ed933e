"""Padding rules for the ops whose positions are computed at run time."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Node, Shape, Size, Value
from onnx2jax.core.dtypes import INT64
from onnx2jax.padding.padder import Padder, Part, Results, fitted, fitted_axis, rule, window


def _aligned(p: Padder, op: core.Gather | core.Scatter, x: Value, indices: Sequence[Part]) -> list[Part]:
    """Crops or extends the indices to one stored shape, whose batch axes have the sizes of those of `x`."""
    shape: Shape = indices[0].shape
    stored = (*x.shape[: op.batch], *p.bounds.stored(shape[op.batch :]))
    return [Part(fitted(index.data, stored), shape) for index in indices]


def _within(p: Padder, index: Value, size: Size) -> Value:
    """The index, with -1 wherever it points into the padding, so that it is out of range there."""
    if not p.bounds.varies(size):
        return index
    index = core.convert(index, INT64)
    return core.where(index < p.size(size), index, -1)


def _one_type(indices: list[Value]) -> list[Value]:
    return [core.convert(x, INT64) for x in indices] if len({x.dtype for x in indices}) > 1 else indices


@rule.register
def _check(op: core.Check, p: Padder, node: Node, x: Part, ok: Part) -> Results:
    """Pads a Check so that it cannot fail in the padding, or in a loop's step that lies in the padding."""
    shape = node.outputs[0].shape
    holds = p.filled(Part(p.fit(ok.data, shape), shape), None, True)
    return core.apply(op, p.fit(x.data, shape), holds if p.active is None else holds | ~p.active)


@rule.register
def _gather(op: core.Gather, p: Padder, node: Node, x: Part, *indices: Part) -> Results:
    aligned = _aligned(p, op, x.data, indices)
    if op.in_range:
        return core.apply(op, x.data, *(index.data for index in aligned))
    for old, index, size in zip(node.inputs[1:], aligned, x.shape[op.axis :], strict=False):
        if (
            p.checks is not None and not old.node.varies
        ):  # on exact sizes this index is a constant, and one out of range raises an error
            wide = core.convert(index.data, INT64)
            inside = Part((wide >= 0) & (wide < p.size(size)), index.shape)
            p.checks.append(core.reduce_min(p.filled(inside, None, True)))
    checked = [_within(p, index.data, size) for index, size in zip(aligned, x.shape[op.axis :], strict=False)]
    return core.apply(op, x.data, *_one_type(checked))


@rule.register
def _scatter(op: core.Scatter, p: Padder, node: Node, x: Part, updates: Part, *indices: Part) -> Results:
    """Pads a Scatter. An update from the padding is dropped, and one into the padding does no harm."""
    first, *others = _aligned(p, op, x.data, indices)
    is_real = p.mask(first)
    leading = first.data if is_real is None else core.where(is_real, core.convert(first.data, INT64), -1)
    places = _one_type([leading, *(index.data for index in others)])
    shape = core.Gather(op.axis, op.batch).infer(x.data.type, *(index.type for index in places)).shape
    return core.apply(op, x.data, fitted(updates.data, shape), *places)


def _clamped(p: Padder, start: Value, whole: Size, length: Size) -> tuple[Value, int]:
    """Clamps `start` so that `length` elements fit in `whole`. Returns it and its greatest possible value."""
    last = core.maximum(core.minimum(core.convert(start, INT64), p.size(whole - length)), 0)
    return last, p.bounds.stored((whole - length,))[0]


@rule.register
def _dynamic_slice(op: core.DynamicSlice, p: Padder, node: Node, x: Part, start: Part) -> Results:
    first, most = _clamped(p, start.data, x.shape[op.axis], op.size)
    return window(x.data, op.axis, first, (0, most), p.bounds.stored((op.size,))[0])


@rule.register
def _dynamic_update(
    op: core.DynamicUpdate, p: Padder, node: Node, x: Part, update: Part, start: Part
) -> Results:
    axis, whole, length = op.axis, int(x.data.shape[op.axis]), update.shape[op.axis]
    first, most = _clamped(p, start.data, x.shape[axis], length)
    run = fitted(update.data, core.replaced(x.data.shape, axis, update.data.shape[axis]))
    if not p.bounds.varies(length):
        return core.dynamic_update(
            fitted_axis(x.data, axis, max(whole, int(run.shape[axis]))), axis, first, run
        )
    offsets = core.along(core.iota(whole) - first, axis, run.rank)
    return core.where(
        (offsets >= 0) & (offsets < p.size(length)), window(run, axis, -first, (-most, 0), whole), x.data
    )
