"""Ops that move elements without looking at them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar

import numpy as np

from onnx2jax import core
from onnx2jax.core.checks import check_sizes, common_dtype, common_shape, normalize_axes, normalize_axis
from onnx2jax.core.dim import (
    Shape,
    Size,
    at_most,
    ceil_div,
    differ,
    exceeds,
    is_none_of,
    is_static,
    max_size,
    product,
    require,
    static,
)
from onnx2jax.core.dtypes import Array
from onnx2jax.core.errors import ShapeError
from onnx2jax.core.graph import Index, Op, Operand, TensorType, Value, apply

_T = TypeVar("_T")


def replaced(items: Sequence[_T], index: int, item: _T) -> tuple[_T, ...]:
    return (*items[:index], item, *items[index:][1:])


def without(items: Iterable[_T], indices: Sequence[int]) -> tuple[_T, ...]:
    return tuple(item for i, item in enumerate(items) if i not in indices)


@dataclass(frozen=True)
class Reshape(Op):
    shape: Shape
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if differ(product(x.shape), product(check_sizes(self.shape))):
            raise ShapeError(f"cannot reshape {x} to {list(self.shape)}: the numbers of elements differ")
        return TensorType(x.dtype, self.shape)

    def fold(self, *operands: Array) -> Array:
        return operands[0].reshape(static(self.shape))


@dataclass(frozen=True)
class Transpose(Op):
    perm: tuple[int, ...]
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if sorted(self.perm) != list(range(len(x.shape))):
            raise ShapeError(f"{list(self.perm)} is not a permutation of the axes of {x}")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.perm))

    def fold(self, *operands: Array) -> Array:
        return operands[0].transpose(self.perm)


@dataclass(frozen=True)
class Broadcast(Op):
    """Repeats a tensor to fill `shape`.

    The operand's axis i becomes the result's `axes[i]`, stretched if its size is 1. `axes` ascend.
    """

    shape: Shape
    axes: tuple[int, ...]
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if min(self.axes, default=0) < 0 or any(
            is_none_of(size, 1, self.shape[axis]) for size, axis in zip(x.shape, self.axes, strict=True)
        ):
            raise ShapeError(f"cannot broadcast {x} to {list(self.shape)}")
        return TensorType(x.dtype, check_sizes(self.shape))

    def fold(self, *operands: Array) -> Array:
        sizes = dict(zip(self.axes, operands[0].shape, strict=True))
        aligned = operands[0].reshape([sizes.get(axis, 1) for axis in range(len(self.shape))])
        return np.broadcast_to(aligned, static(self.shape))


@dataclass(frozen=True)
class Slice(Op):
    """Takes `sizes` elements on each axis, from `starts` and `steps` apart. Steps are positive."""

    starts: Shape
    sizes: Shape
    steps: tuple[int, ...]
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        for whole, start, size, step in zip(x.shape, self.starts, self.sizes, self.steps, strict=True):
            if exceeds(0, start) or (size != 0 and exceeds(start + (size - 1) * step + 1, whole)):
                raise ShapeError(f"cannot take {size} elements from {start} along an axis of {x}")
        return TensorType(x.dtype, check_sizes(self.sizes))

    def fold(self, *operands: Array) -> Array | None:
        if not is_static(self.starts):
            return None
        runs = zip(self.starts, self.sizes, self.steps, strict=True)
        return operands[0][tuple(slice(start, start + size * step, step) for start, size, step in runs)]


@dataclass(frozen=True)
class Reverse(Op):
    axes: tuple[int, ...]
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]

    def fold(self, *operands: Array) -> Array:
        return np.flip(operands[0], self.axes)


@dataclass(frozen=True)
class Concat(Op):
    axis: int
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        rests = [without(x.shape, [self.axis]) for x in operands]
        if any(len(x.shape) != len(operands[0].shape) for x in operands):
            raise ShapeError(f"cannot concatenate {list(operands)}: the ranks differ")
        rest = common_shape(f"concatenating {list(operands[:4])}, apart from axis {self.axis},", *rests)
        total = sum(x.shape[self.axis] for x in operands)
        return TensorType(common_dtype("concat", *operands), (*rest[: self.axis], total, *rest[self.axis :]))

    def fold(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class StackLayers(Op):
    """Stacks the weights of equal layers on a new first axis, for a loop over them."""

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(operands[0].dtype, (len(operands), *operands[0].shape))

    def fold(self, *operands: Array) -> Array:
        return np.stack(operands)


@dataclass(frozen=True)
class Pad(Op):
    """Surrounds a tensor with a scalar. Negative amounts crop."""

    pads: tuple[tuple[Size, Size], ...]
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        shape = tuple(low + n + high for n, (low, high) in zip(operands[0].shape, self.pads, strict=True))
        return TensorType(common_dtype("pad", *operands), check_sizes(shape))

    def fold(self, *operands: Array) -> Array | None:
        x, value = operands
        if not all(at_most(0, amount) and is_static(pair) for pair in self.pads for amount in pair):
            return None
        runs = list(zip(x.shape, self.pads, strict=True))
        result = np.full(static(low + n + high for n, (low, high) in runs), value, np.result_type(x, value))
        result[tuple(slice(low, low + n) for n, (low, _) in runs)] = x
        return result


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """Reshapes `x`. One size may be -1, and is then inferred from the number of elements."""
    shape = tuple(shape)
    if -1 in shape:
        axis = shape.index(-1)
        have, want = list(x.shape), []
        for size in without(shape, [axis]):  # cancel equal sizes first, as they may be symbolic or 0
            if size in have:
                have.remove(size)
            else:
                want.append(size)
        if -1 in want or 0 in want:
            raise ShapeError(f"cannot reshape {x} to {list(shape)}: the size of -1 is ambiguous")
        shape = replaced(shape, axis, product(have) // product(want))
    return x if shape == x.shape else apply(Reshape(shape), x)


def flatten(x: Value) -> Value:
    return reshape(x, (x.size,))


def unsqueeze(x: Value, axes: int | Sequence[int]) -> Value:
    """Inserts axes of size 1. `axes` are their positions in the result."""
    rank = x.rank + (1 if isinstance(axes, int) else len(axes))
    added, sizes = normalize_axes(axes, rank), iter(x.shape)
    return reshape(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(x: Value, axes: int | Sequence[int]) -> Value:
    axes = normalize_axes(axes, x.rank)
    if any(differ(x.shape[axis], 1) for axis in axes):
        raise ShapeError(f"cannot squeeze the axes {list(axes)} of {x}: a size is not 1")
    return reshape(x, without(x.shape, axes))


def transpose(x: Value, perm: Iterable[int]) -> Value:
    perm = normalize_axes(perm, x.rank)
    return x if perm == tuple(range(x.rank)) else apply(Transpose(perm), x)


def moveaxis(x: Value, source: int, destination: int) -> Value:
    source = normalize_axis(source, x.rank)
    perm = list(without(range(x.rank), [source]))
    perm.insert(normalize_axis(destination, x.rank), source)
    return transpose(x, perm)


def broadcast_to(x: Value, shape: Sequence[Size], axes: Iterable[int] | None = None) -> Value:
    """Broadcasts `x` to `shape`.

    `axes` says where each axis of `x` goes, in ascending order. By default they are the last ones.
    """
    if x.shape == tuple(shape):
        return x
    return apply(Broadcast(tuple(shape), tuple(axes or range(len(shape) - x.rank, len(shape)))), x)


def along(x: Value, axis: int, rank: int) -> Value:
    """Reshapes a vector so that it broadcasts along `axis` of a tensor of `rank`."""
    return reshape(x, replaced((1,) * rank, normalize_axis(axis, rank), x.size))


def narrow(x: Value, axis: int, start: Size, size: Size, step: int = 1) -> Value:
    """Slices `size` elements along `axis`, from `start` and `step` apart. They must all exist."""
    axis = normalize_axis(axis, x.rank)
    if start == 0 and size == x.shape[axis] and step == 1:
        return x
    starts, steps = replaced((0,) * x.rank, axis, start), replaced((1,) * x.rank, axis, step)
    return apply(Slice(starts, replaced(x.shape, axis, size), steps), x)


def subscript(x: Value, index: tuple[Index, ...]) -> Value:
    """NumPy's basic indexing, but with positive steps, and bounds that must be in range."""
    rest = (slice(None),) * (x.rank - sum(item is not None and item is not ... for item in index))
    cut = index.index(...) if ... in index else len(index)
    axis, shape = 0, list[Size]()
    for item in (*index[:cut], *rest, *index[cut + 1 :]):
        if item is None:
            shape.append(1)
            continue
        whole = x.shape[normalize_axis(axis, x.rank)]
        if isinstance(item, slice):
            start, step = _position(item.start, 0, whole), item.step or 1
            shape.append(ceil_div(_position(item.stop, whole, whole) - start, step))
            x = narrow(x, axis, start, shape[-1], step)
        elif isinstance(item, int):
            x = narrow(x, axis, _position(item, 0, whole), 1)
        axis += 1
    return reshape(x, shape)


def _position(index: Size | None, default: Size, whole: Size) -> Size:
    return default if index is None else index + whole if isinstance(index, int) and index < 0 else index


def split(x: Value, sizes: Sequence[Size], axis: int) -> list[Value]:
    if differ(sum(sizes), x.shape[normalize_axis(axis, x.rank)]):
        raise ShapeError(f"cannot split axis {axis} of {x} into {list(sizes)}")
    starts = accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


def unstack(x: Value, axis: int = 0) -> list[Value]:
    count = x.shape[normalize_axis(axis, x.rank)]
    return [squeeze(narrow(x, axis, i, 1), axis) for i in range(count)]


def reverse(x: Value, axes: int | Iterable[int]) -> Value:
    axes = normalize_axes(axes, x.rank)
    return apply(Reverse(axes), x) if axes else x


def concat(xs: Sequence[Value], axis: int) -> Value:
    axis = normalize_axis(axis, xs[0].rank)
    return xs[0] if len(xs) == 1 else apply(Concat(axis), *xs)


def stack(xs: Sequence[Value], axis: int = 0) -> Value:
    return concat([unsqueeze(x, axis) for x in xs], axis)


def pad(x: Value, pads: Sequence[tuple[Size, Size]], value: Operand = 0) -> Value:
    """Surrounds `x` with `value`. `pads` has a (before, after) pair for each axis."""
    if len(pads) != x.rank:
        raise ShapeError(f"cannot pad {x} by {list(pads)}: there must be a pair for each axis")
    if all(pair == (0, 0) for pair in pads):
        return x
    scalar = reshape(value, ()) if isinstance(value, Value) else core.constant(value, x.dtype)
    return apply(Pad(tuple(pads)), x, scalar)


def pad_axis(x: Value, axis: int, before: Size, after: Size, value: Operand = 0) -> Value:
    none: tuple[Size, Size] = (0, 0)
    return pad(x, replaced((none,) * x.rank, normalize_axis(axis, x.rank), (before, after)), value)


def window_count(size: Size, window: Size, stride: int, dilation: int, pads: tuple[Size, Size]) -> Size:
    """How many windows fit along a padded axis. A symbolic axis is taken to be long enough for one."""
    count = (size + pads[0] + pads[1] - (window - 1) * dilation - 1) // stride + 1
    require(count)
    return max_size(count, 0) if isinstance(count, int) else count
