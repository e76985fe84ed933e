"""Sequences. Their lengths are known during expansion, like shapes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from onnx2jax import core
from onnx2jax.core import (
    ShapeError,
    Tail,
    TensorList,
    Undecided,
    UnsupportedError,
    Value,
    dtypes,
)
from onnx2jax.core.dtypes import DType
from onnx2jax.ops.control.scan import compiled_scan
from onnx2jax.ops.control.subgraph import iteration, tensors
from onnx2jax.ops.registry import Int, Static, Subgraph, operator

MAX_SPLIT_PIECES = 2**20
_MANY_ITEMS = 16
_OUT_OF_RANGE = "position {} is out of range for a sequence of length {}"


def _listed(items: Sequence[Value], dtype: DType) -> TensorList:
    for x in items:
        if x.dtype != dtype:
            raise ShapeError(f"a sequence of {dtypes.dtype_name(dtype)} cannot hold {x}")
    return TensorList(tuple(items), dtype)


def _position(position: int, length: int, extra: int = 0) -> int:
    if not -length <= position < length + extra:
        raise ShapeError(_OUT_OF_RANGE.format(position, length))
    return position + length if position < 0 else position


@operator("SequenceEmpty", since=11)
def sequence_empty(*, dtype: int = 1) -> TensorList:
    return TensorList((), dtypes.from_onnx(dtype))


@operator("SequenceConstruct", since=11)
def sequence_construct(first: Value, *rest: Value) -> TensorList:
    return _listed([first, *rest], first.dtype)


@operator("SequenceLength", since=11)
def sequence_length(sequence: TensorList) -> Value:
    return core.constant(len(sequence.items), dtypes.INT64)


@operator("SequenceAt", since=11)
def sequence_at(sequence: TensorList, position: Static) -> Value:
    """Gathers at a position that depends on data, and reads that position only if the items' types differ."""
    position = core.reshape(position, ())
    if position.data is None and len({x.type for x in sequence.items}) == 1:
        length = len(sequence.items)
        position = core.check_range(position, -length, length, _OUT_OF_RANGE.format("{}", length))
        return core.take(concat_from_sequence(sequence, axis=0, new_axis=1), position)
    return sequence.items[_position(int(core.read(position)), len(sequence.items))]


@operator("SequenceInsert", since=11)
def sequence_insert(sequence: TensorList | Tail, x: Value, position: Int | None = None) -> TensorList:
    items = list(sequence.items)
    if position is not None and isinstance(sequence, Tail):
        raise Undecided("a position is needed in a sequence that grows")
    items.insert(len(items) if position is None else _position(position, len(items), extra=1), x)
    # Exporters leave SequenceEmpty at its default type, so the first item decides.
    grown = _listed(items, sequence.dtype if sequence.items else x.dtype)
    return replace(sequence, items=grown.items, dtype=grown.dtype, stacked=None)


@operator("SequenceErase", since=11)
def sequence_erase(sequence: TensorList, position: Int | None = None) -> TensorList:
    index = _position(-1 if position is None else position, len(sequence.items))
    return TensorList(core.without(sequence.items, [index]), sequence.dtype)


@operator("SplitToSequence", since=11)
def split_to_sequence(
    x: Value, split: Static | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorList:
    """Honours `keepdims=0` also with a scalar `split` of 1, which is how PyTorch writes unbind.

    By the specification, it counts only without `split`.
    """
    axis = core.normalize_axis(axis, x.rank)
    if split is not None and split.rank:
        return TensorList(tuple(core.split(x, core.read_sizes(split), axis)), x.dtype)
    size, whole = 1 if split is None else int(core.read(split)), int(x.shape[axis])
    if size < 1:
        raise ShapeError(f"cannot split into pieces of size {size}")
    if whole // size > MAX_SPLIT_PIECES:
        raise UnsupportedError(
            f"it makes a sequence of over {MAX_SPLIT_PIECES:,} tensors, which is the limit"
        )
    if size == 1 and not keepdims:
        return TensorList(tuple(core.unstack(x, axis)), x.dtype, core.moveaxis(x, axis, 0))
    sizes = [min(size, whole - start) for start in range(0, whole, size)]
    pieces = tuple(core.split(x, sizes, axis))
    if whole % size or not whole:
        return TensorList(pieces, x.dtype)
    parts = core.reshape(x, (*x.shape[:axis], whole // size, size, *x.shape[axis + 1 :]))
    return TensorList(pieces, x.dtype, core.moveaxis(parts, axis, 0))


@operator("ConcatFromSequence", since=11)
def concat_from_sequence(sequence: TensorList, *, axis: int, new_axis: int = 0) -> Value:
    if not sequence.items:
        raise ShapeError("cannot concatenate an empty sequence")
    if sequence.stacked is None:
        return (core.stack if new_axis else core.concat)(sequence.items, axis)
    shape = sequence.items[0].shape
    axis = core.normalize_axis(axis, len(shape) + bool(new_axis))
    moved = core.moveaxis(sequence.stacked, 0, axis)
    if new_axis:
        return moved
    return core.reshape(moved, core.replaced(shape, axis, len(sequence.items) * shape[axis]))


def _mapped_in_a_loop(
    operands: Sequence[TensorList | Value], places: Sequence[int], body: Subgraph
) -> list[TensorList] | None:
    """Maps the items at `places`, which have equal types, in a compiled loop. None if it must be unrolled."""
    sequences, inside = [x for x in operands if isinstance(x, TensorList)], list[Value]()
    if any(x.dtype == dtypes.STRING or x.items[places[0]].data is not None for x in sequences):
        return None

    def step(index: Value, *items: Value) -> Sequence[Value]:
        given = iter(items)
        inside[:] = tensors(body(*(next(given) if isinstance(x, TensorList) else x for x in operands)))
        return inside

    stacks = [
        x.stacked
        if x.stacked is not None and len(places) == len(x.items)
        else core.stack([x.items[i] for i in places])
        for x in sequences
    ]
    with suppress(Undecided):
        if results := compiled_scan(step, [], core.constant(np.array(places), dtypes.INT64), stacks):
            # A result that is known, such as an item's shape, stays so.
            return [
                TensorList(tuple(core.unstack(y)), y.dtype, y)
                if one.data is None
                else TensorList((core.constant(one.data, one.dtype),) * len(places), one.dtype)
                for y, one in zip(results, inside, strict=True)
            ]
    return None


@operator("SequenceMap", since=17)
def sequence_map(sequence: TensorList, *others: TensorList | Value, body: Subgraph) -> Sequence[TensorList]:
    """Maps many items of one shape in a compiled loop, and the others one by one."""
    operands = (sequence, *others)
    sequences = [x.items for x in operands if isinstance(x, TensorList)]
    if len(lengths := set(map(len, sequences))) > 1:
        raise ShapeError(f"the sequences must have one length, not {sorted(lengths)}")
    if not sequence.items:
        return [TensorList((), sequence.dtype if dtype is None else dtype) for dtype in body.output_dtypes]
    alike: dict[tuple[core.TensorType, ...], list[int]] = {}
    for i, items in enumerate(zip(*sequences, strict=True)):
        alike.setdefault(tuple(x.type for x in items), []).append(i)
    rows: dict[int, Sequence[Value]] = {}
    for places in alike.values():
        if len(places) >= _MANY_ITEMS and (columns := _mapped_in_a_loop(operands, places, body)):
            if len(alike) == 1:
                return columns
            rows.update(zip(places, zip(*(x.items for x in columns), strict=True), strict=True))
            continue
        for i in places:
            with iteration(i):
                rows[i] = tensors(body(*(x.items[i] if isinstance(x, TensorList) else x for x in operands)))
    return [
        _listed(column, column[0].dtype) for column in zip(*map(rows.__getitem__, sorted(rows)), strict=True)
    ]
