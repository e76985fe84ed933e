"""Ops whose positions are computed at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from onnx2jax.core.checks import check_shape, common_dtype, common_shape, normalize_axis
from onnx2jax.core.dim import Shape, Size, exceeds
from onnx2jax.core.dtypes import INT32, Array, DType, is_signed
from onnx2jax.core.elementwise import broadcast_together, check_kind, clip, convert, equal, where
from onnx2jax.core.errors import ShapeError
from onnx2jax.core.graph import Op, TensorType, Value, apply
from onnx2jax.core.layout import along, replaced, reshape, unsqueeze
from onnx2jax.core.runtime_checks import check_range, is_in_range
from onnx2jax.core.sources import iota

ScatterMode: TypeAlias = Literal["set", "add", "mul", "max", "min"]


def _indexed_shape(x: TensorType, indices: Sequence[TensorType], axis: int, batch: int) -> Shape:
    for index in indices:
        check_kind("indexing", index, "i")
    shape = common_shape("indexing", *(index.shape for index in indices))
    if not batch <= axis <= len(x.shape) - len(indices) or batch > len(shape):
        raise ShapeError(f"cannot index {len(indices)} axes of {x} from axis {axis}, with {batch} batch axes")
    leading = common_shape("indexing, on its batch axes,", x.shape[:batch], shape[:batch])
    return (*leading, *x.shape[batch:axis], *shape[batch:], *x.shape[axis + len(indices) :])


def _numpy_index(x: Array, indices: Sequence[Array], axis: int) -> tuple[slice | Array, ...] | None:
    for index, size in zip(indices, x.shape[axis:], strict=False):
        if index.dtype.kind not in "iu" or ((index < 0) | (index >= size)).any():
            return None
    return (*[slice(None)] * axis, *indices)


@dataclass(frozen=True)
class Gather(Op):
    """x[..., i, j, ...]: index tensors of one shape select along consecutive axes from `axis`.

    The first `batch` axes of x and of the indices are paired. A negative or too large index
    gives NaN, or an integer type's extreme, unless `in_range` promises that there is none. An index
    that comes from the model is checked first: see `wrap_index`.
    """

    axis: int
    batch: int = 0
    in_range: bool = False
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        x, *indices = operands
        return TensorType(x.dtype, _indexed_shape(x, indices, self.axis, self.batch))

    def fold(self, *operands: Array) -> Array | None:
        x, *indices = operands
        index = _numpy_index(x, indices, self.axis)
        if index is None:
            return None
        if not self.batch:
            return np.asarray(x[index], x.dtype)
        result = np.empty(self.infer(*(TensorType(a.dtype, a.shape) for a in operands)).shape, x.dtype)
        for at in np.ndindex(x.shape[: self.batch]):
            result[at] = x[at][(*index[self.batch : self.axis], *(i[at] for i in indices))]
        return result


@dataclass(frozen=True)
class Scatter(Op):
    """Combines updates into the elements that Gather would read. Indices out of range are dropped."""

    axis: int
    batch: int = 0
    mode: ScatterMode = "set"
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        x, updates, *indices = operands
        common_dtype("scatter", x, updates)
        check_shape("the update", updates, _indexed_shape(x, indices, self.axis, self.batch))
        return x

    def fold(self, *operands: Array) -> Array | None:
        x, updates, *indices = operands
        index = _numpy_index(x, indices, self.axis)
        if index is None or self.batch or self.mode != "set":
            return None
        result = x.astype(np.result_type(x, updates))
        result[index] = updates if updates.ndim else updates[()]
        return result


@dataclass(frozen=True)
class DynamicSlice(Op):
    """Takes `size` elements along `axis` from a scalar start, which is clamped so that they fit."""

    axis: int
    size: Size

    def infer(self, *operands: TensorType) -> TensorType:
        x, _ = operands
        if exceeds(self.size, x.shape[self.axis]):
            raise ShapeError(f"cannot take {self.size} elements along axis {self.axis} of {x}")
        return TensorType(x.dtype, replaced(x.shape, self.axis, self.size))


@dataclass(frozen=True)
class DynamicUpdate(Op):
    """Overwrites a run along `axis` from a scalar start, which is clamped so that it fits."""

    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        x, update, start = operands
        common_dtype("an update", x, update)
        check_shape(
            "the update", update, DynamicSlice(self.axis, update.shape[self.axis]).infer(x, start).shape
        )
        return x


def gather(
    x: Value, indices: Sequence[Value], axis: int = 0, *, batch: int = 0, in_range: bool = False
) -> Value:
    """Builds a Gather, from indices that are broadcast together."""
    return apply(Gather(normalize_axis(axis, x.rank), batch, in_range), x, *broadcast_together(*indices))


def scatter(
    x: Value,
    indices: Sequence[Value],
    updates: Value,
    axis: int = 0,
    *,
    batch: int = 0,
    mode: ScatterMode = "set",
) -> Value:
    """Builds a Scatter, from indices that are broadcast together."""
    return apply(
        Scatter(normalize_axis(axis, x.rank), batch, mode), x, updates, *broadcast_together(*indices)
    )


def wrap_index(index: Value, size: Size) -> Value:
    """Adds `size` to the negative indices, which count from the end, and checks that all are in range."""
    check_kind("indexing", index.type, "i")
    if is_in_range(index, 0, size):
        return index
    index = check_range(index, -size, size, f"index {{}} is out of range for an axis of size {size}")
    if not is_signed(index.dtype):
        return index
    index = index if index.dtype.itemsize >= 4 else convert(index, INT32)
    # The index is clipped to negative values first, so that adding `size` provably cannot overflow.
    negative = index if index.data is not None else clip(index, -size - 1, -1)
    return where(index < 0, negative + size, index)


def take(x: Value, index: Value, axis: int = 0) -> Value:
    """NumPy's take: negative indices count from the end."""
    return gather(x, [wrap_index(index, x.shape[normalize_axis(axis, x.rank)])], axis)


def dynamic_slice(x: Value, axis: int, start: Value, size: Size) -> Value:
    return apply(DynamicSlice(normalize_axis(axis, x.rank), size), x, reshape(start, ()))


def dynamic_update(x: Value, axis: int, start: Value, update: Value) -> Value:
    return apply(DynamicUpdate(normalize_axis(axis, x.rank)), x, update, reshape(start, ()))


def one_hot(index: Value, size: Size, axis: int, dtype: DType) -> Value:
    """Encodes `index` on a new axis of `size` at `axis`: 1 at the index, 0 elsewhere.

    An index out of range gives all zeros.
    """
    positions = along(iota(size, index.dtype), axis, index.rank + 1)
    return convert(equal(unsqueeze(index, axis), positions), dtype)
