"""Ops that combine or order the elements along axes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from onnx2jax.core import dtypes
from onnx2jax.core.checks import check_sizes, common_shape, normalize_axes, normalize_axis
from onnx2jax.core.dim import Shape, Size, exceeds, max_size, min_size, product
from onnx2jax.core.dtypes import INT64, STRING, Array
from onnx2jax.core.elementwise import check_kind, convert, widen
from onnx2jax.core.errors import ShapeError
from onnx2jax.core.graph import Op, TensorType, Value, apply, apply_many
from onnx2jax.core.layout import Broadcast, broadcast_to, reshape, unsqueeze, window_count, without
from onnx2jax.core.sources import constant, iota

ReduceName: TypeAlias = Literal["sum", "prod", "max", "min"]
CumulativeName: TypeAlias = Literal["sum", "prod", "max", "logsumexp"]
Axes: TypeAlias = int | Iterable[int] | None

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_SYMBOLIC = {
    **_UFUNCS,
    "max": np.frompyfunc(max_size, 2, 1, identity=None),
    "min": np.frompyfunc(min_size, 2, 1, identity=None),
}


def identity_of(name: ReduceName, dtype: dtypes.DType) -> float:
    """The result of reducing no elements."""
    return int(name == "prod") if name in ("sum", "prod") else dtypes.extremes(dtype)[name == "min"]


@dataclass(frozen=True)
class Reduce(Op):
    """Combines the elements along `axes`, and drops those axes.

    `max` and `min` keep NaN, and on booleans they are any and all. 16-bit floats accumulate in float32.
    """

    name: ReduceName
    axes: tuple[int, ...]
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        check_kind(self.name, x, "ifc" if self.name in ("sum", "prod") else "bif")
        return TensorType(x.dtype, without(x.shape, self.axes))

    def fold(self, *operands: Array) -> Array | None:
        (x,) = operands
        if not x.size or not (x.dtype.kind in "biuO" or x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)):
            return None
        if x.dtype == STRING:  # an array of objects, here Dims
            return np.asarray(_SYMBOLIC[self.name].reduce(x, self.axes), x.dtype)
        return np.asarray(_UFUNCS[self.name].reduce(x, self.axes))


@dataclass(frozen=True)
class Peak(Reduce):
    """A maximum that may ignore a NaN, which can be faster. It suits `sub_peak`, which keeps the NaN."""


@dataclass(frozen=True)
class Extremes(Op):
    """The least and the greatest float along `axes`, in one loop that compiles quickly, with no gradient."""

    axes: tuple[int, ...]

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        return (TensorType(x.dtype, without(x.shape, self.axes)),) * 2


@dataclass(frozen=True)
class ArgReduce(Op):
    """The index of the first greatest or least element. A NaN counts as both the greatest and the least."""

    name: Literal["max", "min"]
    axis: int
    dtype: dtypes.DType = INT64

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        check_kind(f"arg{self.name}", x, "bif")
        if exceeds(1, x.shape[self.axis]):
            raise ShapeError(f"axis {self.axis} of {x} is empty, so it has no arg{self.name}")
        return TensorType(self.dtype, without(x.shape, [self.axis]))


@dataclass(frozen=True)
class Cumulative(Op):
    name: CumulativeName
    axis: int
    reverse: bool = False
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        check_kind(f"a cumulative {self.name}", operands[0], "if")
        return operands[0]

    def fold(self, *operands: Array) -> Array | None:
        if self.reverse or self.name not in ("sum", "prod") or operands[0].dtype.kind not in "iuO":
            return None
        return _UFUNCS[self.name].accumulate(operands[0], self.axis)


@dataclass(frozen=True)
class ReduceWindow(Op):
    """Reduces each position of a sliding window. Padding counts as the reduction's identity.

    `window`, `strides`, `dilations` and `pads` have an entry for every axis of the operand.
    """

    name: Literal["sum", "max"]
    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[Size, Size], ...]

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        check_kind("pooling", x, "if")
        axes = zip(x.shape, self.window, self.strides, self.dilations, self.pads, strict=True)
        return TensorType(x.dtype, tuple(window_count(*axis) for axis in axes))


@dataclass(frozen=True)
class Softmax(Op):
    """A softmax or its logarithm, computed relative to the largest element and in at least float32."""

    axis: int
    log: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        check_kind("softmax", operands[0], "f")
        return operands[0]


@dataclass(frozen=True)
class Sort(Op):
    """Stably sorts all operands by the first `keys` of them, ascending, with NaN last."""

    axis: int
    keys: int

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        shape = common_shape("sort", *(x.shape for x in operands))
        return tuple(TensorType(x.dtype, shape) for x in operands)


@dataclass(frozen=True)
class TopK(Op):
    """The k greatest along the last axis, descending, and their indices. Ties go to the lower index."""

    k: Size
    dtype: dtypes.DType = INT64  # the type of the indices

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        (x,) = operands
        if exceeds(self.k, x.shape[-1]):
            raise ShapeError(f"cannot take the top {self.k} of {x.shape[-1]} elements")
        shape: Shape = check_sizes((*x.shape[:-1], self.k))
        return TensorType(x.dtype, shape), TensorType(self.dtype, shape)


def reduce(name: ReduceName, x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    """Reduces `x` along `axes`. None means all axes, and an empty sequence none."""
    axes = tuple(sorted(normalize_axes(axes, x.rank)))
    match x:
        # The sum of a mask of ones is a size, and files take a cache's length from it.
        case Value(Broadcast(), (one,)) if name == "sum" and one.size == 1 and dtypes.is_integer(x.dtype):
            count = constant(product(x.shape[axis] for axis in axes), INT64)
            result = broadcast_to(reshape(one, ()) * convert(count, x.dtype), without(x.shape, axes))
        case _:
            result = apply(Reduce(name, axes), x) if axes else x
    return unsqueeze(result, axes) if keepdims else result


reduce_sum, reduce_prod = partial(reduce, "sum"), partial(reduce, "prod")
reduce_max, reduce_min = partial(reduce, "max"), partial(reduce, "min")


def reduce_mean(x: Value, axes: Axes = None, keepdims: bool = False) -> Value:
    axes = normalize_axes(axes, x.rank)
    total = reduce_sum(widen(x) if dtypes.is_float(x.dtype) else x, axes, keepdims)
    count = product(x.shape[axis] for axis in axes)
    return total if count == 0 and dtypes.is_integer(x.dtype) else convert(total / count, x.dtype)


def argmax(x: Value, axis: int) -> Value:
    return apply(ArgReduce("max", normalize_axis(axis, x.rank)), x)


def argmin(x: Value, axis: int) -> Value:
    return apply(ArgReduce("min", normalize_axis(axis, x.rank)), x)


def cumulative(name: CumulativeName, x: Value, axis: int, reverse: bool = False) -> Value:
    return apply(Cumulative(name, normalize_axis(axis, x.rank), reverse), x)


def reduce_window(
    name: Literal["sum", "max"],
    x: Value,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[tuple[Size, Size]],
) -> Value:
    return apply(ReduceWindow(name, tuple(window), tuple(strides), tuple(dilations), tuple(pads)), x)


def softmax(x: Value, axis: int, log: bool = False) -> Value:
    return apply(Softmax(normalize_axis(axis, x.rank), log), x)


def sort(xs: Sequence[Value], axis: int, keys: int = 1) -> tuple[Value, ...]:
    return apply_many(Sort(normalize_axis(axis, xs[0].rank), keys), *xs)


def argsort(keys: Sequence[Value]) -> Value:
    """The indices that sort stably by the first vector in `keys`, then by the second, and so on."""
    return sort([*keys, iota(keys[0].shape[0])], 0, len(keys))[-1]


def top_k(x: Value, k: Size) -> tuple[Value, Value]:
    values, indices = apply_many(TopK(k), x)
    return values, indices
