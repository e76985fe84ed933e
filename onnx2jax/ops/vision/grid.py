"""Sampling an image at computed places: GridSample, its AffineGrid, and DeformConv."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes
from onnx2jax.ops.registry import MICROSOFT, Sizes, operator
from onnx2jax.ops.tensors.pad import reflected
from onnx2jax.ops.vision.interpolation import Tap, neighbours, sample
from onnx2jax.ops.windows.conv import add_bias
from onnx2jax.ops.windows.geometry import Window, kernel_taps, spatial_shape, tap_positions, windows


def _near_axis(coordinate: Value, size: Size) -> Value:
    """Clips a coordinate to just where all its taps miss the axis, so that infinities give no NaN."""
    return core.clip(coordinate, -3, size + 2)


def _grid_taps(normalized: Value, size: Size, mode: str, padding_mode: str, align_corners: int) -> list[Tap]:
    shifted = normalized + 1
    coordinate = shifted / 2 * (size - 1) if align_corners else (shifted * size - 1) / 2
    if padding_mode != "reflection":
        coordinate = _near_axis(coordinate, size)
    if mode == "nearest":
        taps = [Tap(core.unary("round", coordinate), core.constant(1, coordinate.dtype))]
    else:
        taps = neighbours(coordinate, mode)
    if padding_mode != "reflection":
        return taps
    return [
        Tap(reflected(position, size, repeat_ends=not align_corners), weight) for position, weight in taps
    ]


@operator("GridSample", since=20)
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    core.check_choice("mode", mode, ("linear", "nearest", "cubic"))
    core.check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    sizes = spatial_shape(x)
    core.check_rank("the grid", grid, x.rank)
    core.check_shape("the grid", grid, (x.shape[0], *grid.shape[1:-1], len(sizes)))
    images = core.moveaxis(x if mode == "nearest" else core.widen(x), 1, -1)
    grid = core.widen(grid) if images.dtype != dtypes.FLOAT64 else core.convert(grid, images.dtype)
    taps = [
        _grid_taps(grid[..., len(sizes) - 1 - axis], size, mode, padding_mode, align_corners)
        for axis, size in enumerate(sizes)
    ]
    return core.convert(core.moveaxis(sample(images, taps, 1, padding_mode == "zeros"), -1, 1), x.dtype)


@operator("GridSample", since=16)
@operator("GridSample", domain=MICROSOFT)
def grid_sample_16(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "bilinear", padding_mode: str = "zeros"
) -> Value:
    core.check_choice("mode", mode, ("bilinear", "nearest", "bicubic"))
    mode = mode.removeprefix("bi")
    return grid_sample(x, grid, align_corners=align_corners, mode=mode, padding_mode=padding_mode)


@operator("AffineGrid", since=20)
def affine_grid(theta: Value, size: Sizes, *, align_corners: int = 0) -> Value:
    if len(size) not in (4, 5):
        raise ShapeError(f"size is {list(size)}, but must have 4 or 5 entries")
    rank = len(size) - 2
    core.check_shape("theta", theta, (size[0], rank, rank + 1))
    shape = (theta.shape[0], *size[2:], rank)
    matrix = core.widen(theta)
    *columns, grid = (core.broadcast_to(matrix[..., j], shape, [0, rank + 1]) for j in range(rank + 1))
    for axis, column in enumerate(reversed(columns), start=1):
        i, length = core.iota(shape[axis], grid.dtype), shape[axis]
        share = i / core.max_size(length - 1, 1) if align_corners else (i + 0.5) / length
        grid = grid + column * core.broadcast_to(2 * share - 1, shape, [axis])
    return core.convert(grid, theta.dtype)


def _per_group(channels: Size, groups: int, name: str) -> Size:
    if groups < 1:
        raise InvalidModelError(f"{name} is {groups}, but must be at least 1")
    if core.differ(channels % groups, 0):
        raise ShapeError(f"{name} is {groups}, which does not divide {channels} channels")
    return channels // groups


@operator("DeformConv", since=19)
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    b: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    offset_group: int = 1,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Samples what each tap of the kernel sees, then multiplies by the kernel."""
    sizes, (batch, channels) = spatial_shape(x), x.shape[:2]
    kernel = kernel_taps(w, x.rank, kernel_shape)
    axes = windows(sizes, kernel, strides, dilations, pads)
    counts = list(map(Window.count, axes, sizes))
    taps, rank = core.product(kernel), len(sizes)
    fan_in, fan_out = _per_group(channels, group, "group"), _per_group(w.shape[0], group, "group")
    sharing = _per_group(channels, offset_group, "offset_group")
    core.check_shape("the kernel", w, (w.shape[0], fan_in, *kernel))
    core.check_shape("offset", offset, (batch, offset_group * taps * rank, *counts))

    offsets = core.reshape(core.widen(offset), (batch, offset_group, *kernel, rank, *counts))
    moved = [
        neighbours(_near_axis(core.convert(position, shift.dtype) + shift, size), "linear")
        for position, shift, size in zip(
            tap_positions(axes, counts), core.unstack(offsets, 2 + rank), sizes, strict=True
        )
    ]
    images = core.moveaxis(core.reshape(core.widen(x), (batch, offset_group, sharing, *sizes)), 2, -1)
    seen = sample(images, moved, 2, zeros_outside=True)
    if mask is not None:
        core.check_shape("mask", mask, (batch, offset_group * taps, *counts))
        seen = seen * core.reshape(core.widen(mask), (*seen.shape[:-1], 1))

    columns = core.reshape(core.moveaxis(seen, -1, 2), (batch, group, fan_in * taps, *counts))
    filters = core.reshape(core.widen(w), (group, fan_out, fan_in * taps))
    y = core.moveaxis(core.dot(filters, columns, ([2], [2]), ([0], [1])), 2, 0)
    return add_bias(core.convert(core.reshape(y, (batch, w.shape[0], *counts)), x.dtype), b)
