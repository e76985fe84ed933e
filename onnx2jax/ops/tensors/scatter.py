"""Operators that write elements at computed positions."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, UnsupportedError, Value, dtypes
from onnx2jax.ops.operands import check_lengths
from onnx2jax.ops.registry import operator
from onnx2jax.ops.tensors.gather import check_element_indices, row_indices, tuple_components

_MODES: dict[str, core.ScatterMode] = {"none": "set", "add": "add", "mul": "mul", "max": "max", "min": "min"}
_BOOLEAN_MODES: dict[str, core.ScatterMode] = {**_MODES, "add": "max", "mul": "min"}


def _scatter(x: Value, indices: Sequence[Value], updates: Value, reduction: str) -> Value:
    core.check_choice("reduction", reduction, [*_MODES, "mean"])
    if reduction == "mean":
        return _scatter_mean(x, indices, updates)
    if x.dtype == dtypes.STRING and reduction != "none":
        raise UnsupportedError(f"strings cannot be combined by the reduction {reduction!r}")
    modes = _BOOLEAN_MODES if x.dtype == dtypes.BOOL else _MODES
    return core.scatter(x, indices, updates, mode=modes[reduction])


def _scatter_mean(x: Value, indices: Sequence[Value], updates: Value) -> Value:
    """The mean of each element and its updates. Integers round down."""
    core.check_kind("a mean", x.type, "if")
    is_float = dtypes.is_float(core.common_dtype("scatter", x.type, updates.type))
    wide = dtypes.at_least_float32(x.dtype) if is_float else dtypes.INT64 if x.dtype.itemsize < 8 else x.dtype
    totals = core.scatter(core.convert(x, wide), indices, core.convert(updates, wide), mode="add")
    ones = core.full(core.broadcast_shapes(*(index.shape for index in indices)), 1, wide)
    counts = core.scatter(core.full(x.shape[: len(indices)], 1, wide), indices, ones, mode="add")
    counts = core.unsqueeze(counts, range(len(indices), x.rank))
    mean = totals / counts
    return core.convert(mean if is_float else core.where(mean * counts > totals, mean - 1, mean), x.dtype)


@operator("Scatter", since=9)
@operator("ScatterElements", since=11)
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = core.normalize_axis(axis, x.rank)
    check_element_indices(x, indices, axis)
    indices = row_indices(x, indices, axis)
    grid = [
        core.along(core.iota(size, indices.dtype), i, indices.rank) for i, size in enumerate(indices.shape)
    ]
    return _scatter(x, core.replaced(grid, axis, core.wrap_index(indices, x.shape[axis])), updates, reduction)


@operator("ScatterND", since=11)
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    count = x.rank + indices.rank - 1 - updates.rank  # known even if the tuples' length is symbolic
    if not indices.rank or not 0 <= count <= x.rank or core.differ(indices.shape[-1], count):
        raise ShapeError(f"cannot write {updates} into {x} at the tuples in {indices}")
    if count == 0:  # each empty tuple addresses the whole tensor
        return _scatter(x[None], [core.full(indices.shape[:-1], 0, dtypes.INT64)], updates, reduction)[0]
    return _scatter(x, tuple_components(x, indices, 0, count), updates, reduction)


@operator("TensorScatter", since=24)
def tensor_scatter(
    cache: Value, update: Value, write_indices: Value | None = None, *, axis: int = -2, mode: str = "linear"
) -> Value:
    core.check_choice("mode", mode, ("linear", "circular"))
    axis = core.normalize_axis(axis, cache.rank)
    if axis == 0:
        raise InvalidModelError("axis cannot be 0, which is the batch axis")
    if update.rank != cache.rank or core.exceeds(update.shape[axis], cache.shape[axis]):
        raise ShapeError(f"the update {update} does not fit into the cache {cache} along axis {axis}")
    if write_indices is None:
        write_indices = core.full(cache.shape[:1], 0, dtypes.INT64)
    core.check_shape("write_indices", write_indices, cache.shape[:1])
    room, count = cache.shape[axis], update.shape[axis]
    if mode == "linear":
        first = check_lengths("write_indices", write_indices, room - count)
    else:
        first = core.check(write_indices, write_indices >= 0, "write_indices holds {}, which is negative")
        first = core.binary("rem", first, core.max_size(room, 1))
    positions = first[:, None] + core.iota(count, first.dtype)
    if mode == "circular":
        positions = core.binary("rem", positions, core.max_size(room, 1))
    return core.scatter(cache, [positions], update, axis, batch=1)
