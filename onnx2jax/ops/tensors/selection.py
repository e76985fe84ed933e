"""Operators that keep a number of elements that depends on the data.

Each computes a result of the largest possible size and a count, reads only the count, and narrows.
"""

from collections.abc import Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import Size, TensorType, Value, dtypes
from onnx2jax.core.dtypes import INT64
from onnx2jax.ops.operands import zero
from onnx2jax.ops.registry import operator


def unravel(positions: Value, shape: Sequence[Size]) -> list[Value]:
    """Row-major positions in a tensor of `shape`, as a coordinate for each axis."""
    coordinates: list[Value] = []
    for size in reversed(shape[1:]):
        coordinates.insert(0, core.binary("rem", positions, size))
        positions = positions / size
    return [positions, *coordinates]


def _true_positions(mask: Value) -> Value:
    if mask.data is not None:
        return core.constant(np.flatnonzero(mask.data), INT64)
    flags = core.convert(mask, INT64)
    slots = core.where(mask, core.cumulative("sum", flags, 0) - 1, -1)
    packed = core.scatter(core.full(mask.shape, 0, INT64), [slots], core.iota(mask.size))
    return core.narrow(packed, 0, 0, core.read_size(core.reduce_sum(flags)))


def _is_filled_with_nonzero(x: Value) -> bool:
    """Whether all elements of `x` are known not to be 0, so that NonZero's size is known.

    Exports from before Range existed count with NonZero(ConstantOfShape(n)).
    """
    source = x.node.inputs[0] if isinstance(x.op, core.Broadcast) else x
    return source.data is not None and not core.holds_dims(source) and bool(source.data.all())


@operator("NonZero", since=9)
def nonzero(x: Value) -> Value:
    if _is_filled_with_nonzero(x):
        positions = core.iota(x.size)
    else:
        positions = _true_positions(core.flatten(core.not_equal(x, zero(x.dtype))))
    return core.stack(unravel(positions, x.shape)) if x.rank else core.full((0, positions.size), 0, INT64)


@operator("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    core.check_rank("the condition", condition, 1)
    core.check_kind("a condition", condition.type, "b")
    x, axis = _slices(x, axis)
    condition = core.narrow(condition, 0, 0, core.min_size(condition.size, x.shape[axis]))
    return core.gather(x, [_true_positions(condition)], axis, in_range=True)


def _slices(x: Value, axis: int | None) -> tuple[Value, int]:
    """The tensor and the axis to select along. Without an axis, that is the flattened tensor."""
    return (core.flatten(x), 0) if axis is None else (x, core.normalize_axis(axis, x.rank))


@operator("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    """All NaNs count as one value, which sorts last."""
    x, axis = _slices(x, axis)
    total, width = x.shape[axis], core.product(core.without(x.shape, [axis]))
    rows = core.reshape(core.moveaxis(_sortable(x), axis, 0), (total, width))
    order = _lexical_order(rows)
    is_new = _differs_from_previous(_pick(rows, order))
    inverse = _unpick(core.cumulative("sum", core.convert(is_new, INT64), 0) - 1, order)

    starts = _true_positions(is_new)
    first = _pick(order, starts)
    counts = core.pad_axis(starts, 0, 0, 1, total)[1:] - starts
    if not sorted:
        appearance = _lexical_order(first[:, None])
        inverse = _pick(_unpick(core.iota(first.size), appearance), inverse)
        first, counts = _pick(first, appearance), _pick(counts, appearance)
    return [core.gather(x, [first], axis, in_range=True), first, inverse, counts]


def _pick(x: Value, positions: Value) -> Value:
    return core.gather(x, [positions], in_range=True)


def _unpick(x: Value, permutation: Value) -> Value:
    return core.scatter(x, [permutation], x)


def _sortable(x: Value) -> Value:
    """Replaces strings with their ranks in sorted order, and leaves other types as they are."""
    if x.dtype != dtypes.STRING:
        return x
    return core.host(_string_ranks, [x], [TensorType(INT64, x.shape)])[0]


def _string_ranks(strings: dtypes.Array) -> list[dtypes.Array]:
    return [np.unique(strings, return_inverse=True)[1].reshape(strings.shape)]


def _lexical_order(rows: Value) -> Value:
    """The stable order of a matrix's rows: a stable sort by each column in turn, from the last."""
    count, width = rows.shape
    if width == 0:
        return core.iota(count)
    if rows.data is not None and not core.holds_dims(rows):
        return core.constant(np.lexsort(rows.data.T[::-1]), INT64)
    if width == 1:
        return core.argsort([core.flatten(rows)])

    def refine(order: Value, column: Value) -> Sequence[Value]:
        return core.sort([_pick(column, order), order], 0)[1:]

    return core.scan(refine, [core.iota(count)], [core.transpose(rows, (1, 0))], width, reverse=True)[0]


def _differs_from_previous(rows: Value) -> Value:
    index = core.iota(rows.shape[0])
    previous = _pick(rows, core.maximum(index - 1, 0))
    differs = core.not_equal(rows, previous) & ~(core.is_nan(rows) & core.is_nan(previous))
    return core.reduce_max(differs, 1) | core.equal(index, 0)
