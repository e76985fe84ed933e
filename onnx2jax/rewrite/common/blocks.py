"""Computes attention as a loop over blocks of its result, so that only one block's scores exist at once.

It works backwards from the result: a part of each op's result needs a part of each operand. So it serves
any spelling of attention, and a large mask that is computed is computed a block at a time too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import prod
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Node, Value, ceil_div
from onnx2jax.rewrite.rules import Declined

_MIN_BLOCKS = 4  # fewer are not worth a loop
_MIN_QUERIES = 512  # with fewer, a product spends its time packing the keys
_MAX_GROWTH = 16  # how far a block may exceed its size to have that many queries


@dataclass(frozen=True)
class _Run:
    """A block's `size` of the `extent` positions along one factor of an axis. No `start` means all."""

    extent: int
    size: int
    start: Value | None = None


_Part: TypeAlias = tuple[tuple[_Run, ...], ...]  # the factors of each axis


class _Split(Exception):
    """Raised when a reshape splits a factor that is cut into blocks.

    Its arguments are the factor's run, and the outer of the two new extents.
    """


def in_blocks(node: Node, block_bytes: int, why_not: str) -> Value | Declined:
    """Computes the attention composite `node` in a loop over blocks of about `block_bytes` of scores.

    `why_not` is the reason to decline with if the attention is too small for that.
    """
    op, shape = node.op, node.outputs[0].shape
    assert isinstance(op, core.Composite) and isinstance(op.meaning, core.Attention)
    if not core.is_static(size for x in op.body.nodes for size in x.outputs[0].shape):
        return Declined("its sizes are symbolic")
    keys, whole, budget = int(op.meaning.keys), op.meaning.value_axes, block_bytes // 4
    scores = keys * core.product(core.without(shape, whole))
    if scores < _MIN_BLOCKS * budget or 0 in shape:
        return Declined(why_not)
    y = core.inline(op, node.inputs)
    own = {x.outputs[0] for x in core.ancestors([y], set(node.inputs))}
    lazy = own | _large_terms(node.inputs, max(budget, 4 * int(y.size)))
    factors = [(axis, int(size)) for axis, size in enumerate(shape)]
    while True:
        sizes = iter(_block_sizes([extent for axis, extent in factors if axis not in whole], keys, budget))
        runs = [_Run(extent, extent if axis in whole else next(sizes)) for axis, extent in factors]
        try:
            (blocks,) = _loop(y, [axis for axis, _ in factors], runs, lazy)
        except _Split as split:
            run, outer = split.args
            axis, extent = factors[i := runs.index(run)]
            factors[i : i + 1] = (axis, outer), (axis, extent // outer)
            continue
        if any(x in own and x.size >= scores for x in blocks.inputs):
            return Declined("a step between its products mixes the scores of different queries")
        return core.reshape(_assembled(blocks, runs), shape)


def _large_terms(operands: Sequence[Value], limit: int) -> set[Value]:
    """The values on the way to masks and biases, from the first that has `limit` elements or more."""
    large: set[Value] = set()
    for node in core.ancestors(operands[3:], set(operands[:3])):
        inherits = not isinstance(node.op, core.Dot) and not large.isdisjoint(node.inputs)
        large.update(y for y in node.outputs if inherits or core.at_most(limit, y.size))
    return large


def _block_sizes(rows: Sequence[int], keys: int, budget: int) -> list[int]:
    """A block's size along each axis of `rows`, so that it has about `budget` scores.

    A block takes whole inner axes while they fit, then a run of the next, then one element of each outer
    axis. The first of several axes is the batch. It stays whole, so that a sharded batch stays sharded.
    """
    batch = rows[:1] if len(rows) > 1 else []
    fitting = budget / (keys * prod(batch))
    sizes, room = [], int(max(fitting, min(_MIN_QUERIES, _MAX_GROWTH * fitting), 1))
    for size in reversed(rows[len(batch) :]):
        sizes.append(int(ceil_div(size, ceil_div(size, room))))
        room = max(room // size, 1)
    return [*batch, *reversed(sizes)]


def _loop(y: Value, axes: Sequence[int], runs: list[_Run], lazy: set[Value]) -> Sequence[Value]:
    """Builds the loop that computes `y` a block at a time, and returns the blocks stacked.

    `axes` gives the axis of each of `runs`, whose starts are set here. The values in `lazy` are computed for
    each block, and the others are computed whole and sliced.
    """
    counts = [ceil_div(run.extent, run.size) for run in runs]
    made: dict[tuple[Value, _Part], Value] = {}

    def part_of(x: Value, part: _Part) -> Value:
        if all(run.start is None for axis in part for run in axis):
            return x
        part = tuple(map(_merged, part))
        if (x, part) not in made:
            needed = _operand_parts(x, part) if x in lazy or isinstance(x.op, core.Broadcast) else None
            made[x, part] = (
                _cut(x, part) if needed is None else _redone(x, part, *map(part_of, x.inputs, needed))
            )
        return made[x, part]

    def body(index: Value) -> list[Value]:
        for i, run in enumerate(runs):
            if counts[i] > 1:  # DynamicSlice moves the last block back, so that it fits
                position = core.binary("rem", index / core.product(counts[i + 1 :]), counts[i])
                runs[i] = replace(run, start=position * run.size)
        pairs = list(zip(axes, runs, strict=True))
        return [part_of(y, tuple(tuple(run for at, run in pairs if at == axis) for axis in range(y.rank)))]

    total = core.product(counts)
    return core.scan(body, [], [core.iota(total, core.dtypes.INT32)], total, recompute=True)


def _all(size: core.Size) -> tuple[_Run, ...]:
    return (_Run(int(size), int(size)),)


def _merged(runs: tuple[_Run, ...]) -> tuple[_Run, ...]:
    """Gives a part of an axis one spelling, so that a value which two paths need is computed once."""
    merged: list[_Run] = []
    for is_whole, group in groupby(runs, lambda run: run.start is None):
        own = list(group)
        merged += _all(prod(run.extent for run in own)) if is_whole else own
    return tuple(run for run in merged if run.extent != 1)


def _shape(part: _Part) -> tuple[int, ...]:
    return tuple(prod(run.size for run in axis) for axis in part)


def _operand_parts(x: Value, part: _Part) -> Sequence[_Part] | None:
    """The part of each operand that this part of `x` needs, or None if no `_Part` describes that."""
    is_cut = [any(run.start is not None for run in axis) for axis in part]
    match x:
        case Value(core.Elementwise(), operands):
            return [part] * len(operands)
        case Value(core.Transpose(perm)):
            return [tuple(part[perm.index(axis)] for axis in range(x.rank))]
        case Value(core.Broadcast(_, axes), (source,)):
            return [
                tuple(_all(1) if n == 1 else part[axis] for n, axis in zip(source.shape, axes, strict=True))
            ]
        case Value(core.Reshape(), (source,)):
            return _regrouped([run for axis in part for run in axis if run.extent != 1], source.shape)
        case Value(core.Reduce(_, axes), (source,)):
            rest = iter(part)
            return [tuple(_all(n) if axis in axes else next(rest) for axis, n in enumerate(source.shape))]
        case Value(core.Dot(contract, batch), operands):
            free = iter(part[len(batch[0]) :])
            return [
                tuple(
                    part[paired.index(axis)] if axis in paired else _all(n) if axis in summed else next(free)
                    for axis, n in enumerate(y.shape)
                )
                for y, summed, paired in zip(operands, contract, batch, strict=True)
            ]
        case Value(core.Gather(axis, count), (table, *indices)):
            end, after = axis + indices[0].rank - count, axis + len(indices)
            rows = (*part[:axis], *map(_all, table.shape[axis:after]), *part[end:])
            return [rows, *[part[:count] + part[axis:end]] * len(indices)]
        case Value(core.Softmax(axis) | core.Cumulative(_, axis) | core.Concat(axis)):
            mixed = [axis]
        case Value(core.Slice(), (source,)):
            mixed = [axis for axis, n in enumerate(source.shape) if n != x.shape[axis]]
        case Value(core.Pad(pads)):
            mixed = [axis for axis, pair in enumerate(pads) if pair != (0, 0)]
        case _:
            return None
    if any(is_cut[axis] for axis in mixed):
        return None
    return [
        tuple(part[axis] if is_cut[axis] else _all(n) for axis, n in enumerate(y.shape)) for y in x.inputs
    ]


def _regrouped(runs: list[_Run], shape: core.Shape) -> Sequence[_Part] | None:
    """Groups the runs into the axes of `shape`. Returns None if their borders do not line up."""
    part = []
    for size in core.static(shape):
        axis = []
        while size > 1:
            run = runs.pop(0)
            if size % run.extent and run.extent % size:
                return None
            if run.extent > size and run.start is not None:
                raise _Split(run, size)
            if run.extent > size:
                runs[:0], (run,) = _all(run.extent // size), _all(size)
            axis.append(run)
            size //= run.extent
        part.append(tuple(axis))
    return [tuple(part)]


def _redone(x: Value, part: _Part, *operands: Value) -> Value:
    """Computes a part of `x`, by applying its op to parts of its operands."""
    op = x.op
    if isinstance(op, core.Reshape | core.Broadcast):
        op = replace(op, shape=_shape(part))
    return core.apply(replace(op, sizes=_shape(part)) if isinstance(op, core.Slice) else op, *operands)


def _cut(x: Value, part: _Part) -> Value:
    runs = [run for axis in part for run in axis]
    x = core.reshape(x, [run.extent for run in runs])
    for axis, run in enumerate(runs):
        if run.start is not None:
            x = core.dynamic_slice(x, axis, run.start, run.size)
    return core.reshape(x, _shape(part))


def _assembled(blocks: Value, runs: Sequence[_Run]) -> Value:
    """Joins stacked blocks into a tensor with an axis for each run, and drops what the last blocks repeat."""
    rank, counts = len(runs), [ceil_div(run.extent, run.size) for run in runs]
    blocks = core.reshape(blocks, (*counts, *(run.size for run in runs)))
    paired = core.transpose(blocks, [axis for i in range(rank) for axis in (i, rank + i)])
    y = core.reshape(paired, [count * run.size for count, run in zip(counts, runs, strict=True)])
    for axis, run in enumerate(runs):
        if last := run.extent % run.size:
            head, tail = (
                core.narrow(y, axis, 0, run.extent - last),
                core.narrow(y, axis, y.shape[axis] - last, last),
            )
            y = core.concat([head, tail], axis)
    return y
