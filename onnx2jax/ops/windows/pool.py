"""Pooling over sliding windows and over whole images, and the inverse of max pooling."""

from collections.abc import Callable, Sequence
from typing import Literal

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value
from onnx2jax.ops.registry import Sizes, operator
from onnx2jax.ops.windows.geometry import Window, spatial_shape, tap_positions, windows, with_overhang


def _rounded(axes: list[Window], x: Value, ceil_mode: int, auto_pad: str) -> list[Window]:
    """Applies `ceil_mode` to the windows, except with `auto_pad`, whose sizes do not depend on it."""
    return list(map(with_overhang, axes, x.shape[2:])) if ceil_mode and auto_pad in ("NOTSET", "") else axes


def _slide(name: Literal["sum", "max"], x: Value, axes: Sequence[Window]) -> Value:
    axes = [Window(1, 1, 1, 0, 0)] * 2 + list(axes)
    return core.reduce_window(
        name,
        x,
        [axis.taps for axis in axes],
        [axis.stride for axis in axes],
        [axis.dilation for axis in axes],
        [axis.pads for axis in axes],
    )


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
    output_count: int = 1,
) -> tuple[Value, Value | None]:
    core.check_choice("storage_order", storage_order, (0, 1))
    axes = windows(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad)
    axes = _rounded(axes, x, ceil_mode, auto_pad)
    y = _slide("max", x, axes)
    return y, _max_indices(x, y, axes, bool(storage_order)) if output_count > 1 else None


def _max_indices(x: Value, y: Value, axes: Sequence[Window], column_major: bool) -> Value:
    """Where in the flattened `x` each maximum of `y` first occurs."""
    sizes, rank = x.shape[2:], len(axes)
    area = core.product(sizes)
    position, inside = core.constant(0), core.constant(True)
    for along_axis, size in zip(tap_positions(axes, y.shape[2:]), sizes, strict=True):
        position = position * size + along_axis
        inside = inside & (along_axis >= 0) & (along_axis < size)
    images = core.reshape(x, (*x.shape[:2], area))
    taps = core.gather(images, [core.where(inside, position, 0)], 2, in_range=True)
    tap_axes = range(2, 2 + rank)
    is_max = inside & (core.equal(taps, core.unsqueeze(y, tap_axes)) | core.is_nan(taps))
    first = core.reduce_min(core.where(is_max, position, area - 1), tap_axes)
    if column_major:
        renumbered = core.transpose(core.reshape(core.iota(area), sizes[::-1]), reversed(range(rank)))
        first = core.gather(core.flatten(renumbered), [first], in_range=True)
    image = core.reshape(core.iota(x.shape[0] * x.shape[1]), x.shape[:2])
    return core.broadcast_to(image * area, y.shape, [0, 1]) + first


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """The divisor never counts what `ceil_mode` adds beyond the padding."""
    declared = windows(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad)
    axes = _rounded(declared, x, ceil_mode, auto_pad)
    total = _slide("sum", core.widen(x), axes)
    divisor = core.constant(1)
    for axis, (window, plain) in enumerate(zip(axes, declared, strict=True)):
        counted = plain.pads if count_include_pad else (0, 0)
        counts = _taps_within(window, x.shape[2 + axis], counted)
        divisor = divisor * (core.along(counts, axis, len(axes)) if counts.rank else counts)
    return core.convert(total / core.precompute(core.convert(divisor, total.dtype)), x.dtype)


def _taps_within(window: Window, size: Size, margins: tuple[Size, Size]) -> Value:
    """Counts the taps of each window that fall on the axis or its margins, but at least 1.

    The result is a scalar if all taps of all windows do.
    """
    if all(map(core.at_most, window.pads, margins)):
        return core.constant(window.taps)
    positions = window.positions(window.count(size))
    counted = (positions >= -margins[0]) & (positions < size + margins[1])
    return core.maximum(core.reduce_sum(core.convert(counted, positions.dtype), 0), 1)


def _lp_norm(x: Value, p: float, add_up: Callable[[Value], Value]) -> Value:
    """The p-norm, with `add_up` as its sum. The derivative is 0 wherever an element or the norm is 0."""
    if p <= 0:
        raise InvalidModelError(f"p is {p}, but must be positive")

    def power(base: Value, exponent: float) -> Value:
        zero = core.equal(base, 0)
        return core.where(zero, 0, core.binary("pow", core.where(zero, 1, base), exponent))

    return power(add_up(x * x if p == 2 else power(abs(x), p)), 1 / p)


@operator("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    p: float = 2,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    axes = windows(spatial_shape(x), kernel_shape, strides, dilations, pads, auto_pad)
    axes = _rounded(axes, x, ceil_mode, auto_pad)
    return core.convert(_lp_norm(core.widen(x), p, lambda powers: _slide("sum", powers, axes)), x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return core.reduce_mean(x, range(2, x.rank), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return core.reduce_max(x, range(2, x.rank), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float = 2) -> Value:
    """Computes the norm relative to the largest element, so that no power overflows."""
    wide = core.widen(x)
    largest = core.stop_gradient(global_max_pool(abs(wide)))
    unit = core.where((largest > 0) & (largest < float("inf")), largest, 1)
    norm = _lp_norm(wide / unit, p, lambda powers: core.reduce_sum(powers, range(2, x.rank), keepdims=True))
    return core.convert(norm * unit, x.dtype)


@operator("MaxUnpool", since=9)
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Sizes | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    core.check_shape("indices", indices, x.shape)
    sizes = spatial_shape(x)
    axes = windows(sizes, kernel_shape, strides, pads=pads)
    shape = output_shape or (*x.shape[:2], *map(Window.extent, axes, sizes))
    if len(shape) != x.rank:
        raise ShapeError(f"output_shape is {list(shape)}, but must have a size for each axis of {x}")
    zeros = core.full([core.product(shape)], 0, x.dtype)
    return core.reshape(core.scatter(zeros, [core.check_index(indices, zeros.size)], x), shape)
