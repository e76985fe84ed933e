"""Slice, with bounds that are known, symbolic, or computed at run time."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Dim, InvalidModelError, ShapeError, Size, Undecided, Value, dtypes
from onnx2jax.ops.registry import Ints, Static, operator

# Exporters write "to the end" as some huge number. A symbolic axis is taken to be shorter than this.
_FAR = 10**9


@operator("Slice", since=10)
def slice_(
    x: Value, starts: Static, ends: Static, axes: Ints | None = None, steps: Ints | None = None
) -> Value:
    core.check_rank("starts", starts, 0, 1)
    count = int(starts.size)
    axes = core.normalize_axes(range(count) if axes is None else axes, x.rank)
    steps = [1] * count if steps is None else steps
    if not count == ends.size == len(axes) == len(steps):
        raise ShapeError("starts, ends, axes and steps must have one length")
    if 0 in steps:
        raise InvalidModelError("a step cannot be 0")
    for i, (axis, step) in enumerate(zip(axes, steps, strict=True)):
        start, end = core.element(starts, i), core.element(ends, i)
        try:
            if core.is_size(start) and core.is_size(end):
                x = _known_slice(x, axis, start, end, step)
            else:
                x = _runtime_slice(x, axis, core.flatten(starts)[i], core.flatten(ends)[i], step)
        except Undecided:
            x = core.narrow(x, axis, 0, core.unknown_size())
    return x


@operator("Slice")
def slice_1(
    x: Value, *, starts: Sequence[int], ends: Sequence[int], axes: Sequence[int] | None = None
) -> Value:
    return slice_(x, core.constant(starts, dtypes.INT64), core.constant(ends, dtypes.INT64), axes)


def _clamped(index: Size, whole: Size, low: Size, high: Size) -> Size:
    if isinstance(whole, Dim) and isinstance(index, int) and abs(index) >= _FAR:
        return high if index > 0 else core.min_size(low, high)
    return core.min_size(core.max_size(index + whole if index < 0 else index, low), high)


def _known_slice(x: Value, axis: int, start: Size, end: Size, step: int) -> Value:
    whole = x.shape[axis]
    if step > 0:
        first, stop = _clamped(start, whole, 0, whole), _clamped(end, whole, 0, whole)
    else:  # as a forward slice of the reversed axis
        x = core.reverse(x, axis)
        first, stop = (whole - 1 - _clamped(i, whole, low, whole - 1) for i, low in ((start, 0), (end, -1)))
    size = core.ceil_div(core.max_size(stop - first, 0), abs(step))
    return core.narrow(x, axis, first, size, 1 if size in (0, 1) else abs(step))


def _runtime_slice(x: Value, axis: int, start: Value, end: Value, step: int) -> Value:
    """A slice whose bounds depend on data. Only its length is read, so a moving window compiles once.

    Where start and end differ by a constant, the length is that unless the window leaves the axis.
    A loop counter's range can prove that it does not. Otherwise it is assumed, which a direct call
    checks. Under a transformation, a window that does leave marks the model's outputs: see `core.assume`.
    """
    whole, stride = x.shape[axis], min(abs(step), _FAR)
    span = core.difference(end, start) if step > 0 else core.difference(start, end)
    # An end before the start may be negative, and so count from the axis's end.
    expected = core.ceil_div(span, stride) if span is not None and core.at_most(0, span) else None
    if expected is not None and step == 1 and _is_inside(core.element(start), expected, whole):
        return core.dynamic_slice(x, axis, start, expected)
    start, end = (core.convert(index, dtypes.INT64) for index in (start, end))
    start, end = (core.clip(index, -whole - 1, whole) for index in (start, end))
    start, end = (core.where(index < 0, index + whole, index) for index in (start, end))
    last = whole if step > 0 else whole - 1
    start, end = core.clip(start, 0, last), core.clip(end, 0 if step > 0 else -1, last)
    distance = end - start if step > 0 else start - end
    length = core.where(distance > 0, (distance - 1) / stride + 1, 0)
    size = _length(length, expected, core.ceil_div(whole, stride))
    if step == 1 and x.dtype != dtypes.STRING:  # the host can only gather
        return core.dynamic_slice(x, axis, start, size)
    positions = start + core.iota(size) * (stride if step > 0 else -stride)
    return core.gather(x, [core.clip(positions, 0, whole - 1)], axis)


def _length(length: Value, expected: Size | None, most: Size) -> Size:
    """The size of a run-time slice, from the scalar `length` that holds it.

    On bounded sizes it is a symbol, except in a loop or a branch, where the expected one is assumed.
    """
    scope, is_bounded = core.current_scope(), core.guide.get() is not None
    size = None if expected is None else core.min_size(expected, most)
    if is_bounded and (size is None or scope.claims is None):
        found = core.read_size(length)
        core.require((most if size is None else size) - found)
        return found
    if size is not None and not (scope.resolver.can_read or is_bounded):
        raise Undecided("the window may leave the axis")
    return size if size is not None and core.assume(core.equal(length, size)) else int(core.read(length))


def _is_inside(start: Size, length: Size, whole: Size) -> bool:
    return bool(core.at_most(0, start) and core.at_most(start + length, whole))
