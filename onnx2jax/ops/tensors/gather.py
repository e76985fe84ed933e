"""Operators that read elements at computed positions."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Value
from onnx2jax.ops.operands import check_lengths
from onnx2jax.ops.registry import operator


def check_element_indices(x: Value, indices: Value, axis: int) -> None:
    """Requires that the indices have the rank of `x`, and are no longer on any axis but `axis`."""
    sizes = core.without(zip(indices.shape, x.shape, strict=False), [axis])
    if indices.rank != x.rank or any(core.exceeds(used, whole) for used, whole in sizes):
        raise ShapeError(f"the indices {indices} do not fit {x}, apart from axis {axis}")


def row_indices(x: Value, indices: Value, axis: int) -> Value:
    """The indices without the last axes along which they were only expanded, so that whole rows move."""
    match indices:
        case Value(core.Broadcast(shape, axes), (source,)):
            varied = (at for at, size in zip(axes, source.shape, strict=True) if size != 1)
            partial = (at for at, size in enumerate(shape) if size != x.shape[at])
            rank = max(axis, *varied, *partial, 0) + 1
            kept = [at for at in axes if at < rank]
            return core.broadcast_to(core.reshape(source, source.shape[: len(kept)]), shape[:rank], kept)
    return indices


def tuple_components(x: Value, indices: Value, first_axis: int, count: int) -> list[Value]:
    """The last axis of `indices`, as an index tensor for each of `count` axes of `x`."""
    return [core.wrap_index(indices[..., i], x.shape[first_axis + i]) for i in range(count)]


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = core.normalize_axis(axis, x.rank)
    indices = core.wrap_index(indices, x.shape[axis])
    if indices.data is not None and indices.size == 1:  # a slice, which fuses and differentiates better
        picked = core.narrow(x, axis, core.read_size(indices), 1)
        return core.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
    return core.gather(x, [indices], axis)


@operator("GatherElements", since=11)
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = core.normalize_axis(axis, x.rank)
    check_element_indices(x, indices, axis)
    indices = row_indices(x, indices, axis)
    for other in core.without(range(indices.rank), [axis]):
        x = core.narrow(x, other, 0, indices.shape[other])
    last, indices = indices.rank - 1, core.moveaxis(core.wrap_index(indices, x.shape[axis]), axis, -1)
    return core.moveaxis(core.gather(core.moveaxis(x, axis, last), [indices], last, batch=last), last, axis)


@operator("GatherND", since=11)
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    if not 0 <= batch_dims < indices.rank or not 1 <= int(indices.shape[-1]) <= x.rank - batch_dims:
        raise ShapeError(f"cannot index {x} by the tuples in {indices}, with {batch_dims} batch axes")
    count = int(indices.shape[-1])
    if 0 in x.shape[batch_dims + count :]:  # nothing is read, so any index will do
        return core.reshape(x, (*indices.shape[:-1], *x.shape[batch_dims + count :]))
    components = tuple_components(x, indices, batch_dims, count)
    return core.gather(x, components, batch_dims, batch=batch_dims)


@operator("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise InvalidModelError(f"batch_axis and time_axis are {batch_axis} and {time_axis}, not 0 and 1")
    if x.rank < 2:
        raise ShapeError(f"the input is {x}, but must have rank 2 or more")
    core.check_shape("sequence_lens", lengths, (x.shape[batch_axis],))
    lengths = check_lengths("sequence_lens", lengths, x.shape[time_axis])
    times = core.iota(x.shape[time_axis], lengths.dtype)
    mirrored = lengths[:, None] - 1 - times
    sources = core.where(mirrored < 0, times, mirrored)
    return core.moveaxis(core.gather(core.moveaxis(x, batch_axis, 0), [sources], 1, batch=1), 0, batch_axis)
