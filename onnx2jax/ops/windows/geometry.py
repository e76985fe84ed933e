"""The geometry of sliding windows, shared by convolutions and pools: one Window per spatial axis."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value

_SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Window:
    """`taps` elements, `dilation` apart, that slide along an axis padded by `before` and `after`."""

    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def pads(self) -> tuple[Size, Size]:
        return self.before, self.after

    def count(self, size: Size) -> Size:
        """How many positions the window takes along an axis of `size`."""
        return core.window_count(size, self.taps, self.stride, self.dilation, self.pads)

    def extent(self, count: Size) -> Size:
        """The length that `count` positions cover, less the padding: the inverse of `count`."""
        return (count - 1) * self.stride + self.span - self.before - self.after

    def padded_by(self, total: Size, auto_pad: str) -> Window:
        """Shares `total` padding between the window's ends. An odd element goes first, unless SAME_UPPER."""
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        return replace(self, before=before, after=total - before)

    def positions(self, count: Size) -> Value:
        """The element that each tap reads, as [taps, count]. Those in the padding are out of range."""
        starts = core.iota(count) * self.stride - self.before
        return starts + core.iota(self.taps)[:, None] * self.dilation


def spatial_shape(x: Value) -> core.Shape:
    if x.rank < 3:
        raise ShapeError(f"the input is {x}, but needs a batch axis, a channel axis and a spatial axis")
    return x.shape[2:]


def per_axis(name: str, values: Sequence[int] | None, count: int, least: int) -> Sequence[int]:
    """Checks that an attribute has `count` entries of at least `least`, which is also their default."""
    if not values:
        return (least,) * count
    if len(values) != count or min(values) < least:
        raise InvalidModelError(f"{name} is {list(values)}, but must be {count} numbers of at least {least}")
    return values


def kernel_taps(w: Value, rank: int, kernel_shape: Sequence[int] | None) -> Sequence[int]:
    """The spatial shape of a convolution's kernel, which the attribute may repeat."""
    core.check_rank("the kernel", w, rank)
    if kernel_shape:
        core.check_shape("the kernel", w, (*w.shape[:2], *kernel_shape))
    return kernel_shape or core.static(w.shape[2:])


def windows(
    sizes: Sequence[Size],
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """The windows that ONNX's attributes describe, over spatial axes of these sizes."""
    rank = len(sizes)
    if len(kernel_shape) != rank:
        raise ShapeError(f"the kernel {list(kernel_shape)} does not fit the spatial axes {list(sizes)}")
    auto_pad = auto_pad or "NOTSET"
    core.check_choice("auto_pad", auto_pad, ("NOTSET", "VALID", *_SAME))
    pads = per_axis("pads", pads if auto_pad == "NOTSET" else None, 2 * rank, 0)
    columns = (
        per_axis("kernel_shape", kernel_shape, rank, 1),
        per_axis("strides", strides, rank, 1),
        per_axis("dilations", dilations, rank, 1),
    )
    result = list(map(Window, *columns, pads[:rank], pads[rank:]))
    if auto_pad not in _SAME:
        return result
    return [
        window.padded_by(core.max_size(window.extent(core.ceil_div(size, window.stride)) - size, 0), auto_pad)
        for window, size in zip(result, sizes, strict=True)
    ]


def with_overhang(window: Window, size: Size) -> Window:
    """Adds the padding for `ceil_mode`, where a last, partial window counts if it starts before the end."""
    window = replace(window, after=core.min_size(window.after + window.stride, window.span) - 1)
    if not isinstance(size, int):
        return window
    unused = size - window.extent(window.count(size))
    return replace(window, after=core.max_size(window.after - core.max_size(unused, 0), 0))


def transposed_windows(
    sizes: Sequence[Size],
    plain: Sequence[Window],
    auto_pad: str,
    output_padding: Sequence[int] | None,
    output_shape: Sequence[int] | None,
) -> list[Window]:
    """The windows of a transposed convolution, whose pads crop its output. A negative pad extends it."""
    extras = per_axis("output_padding", output_padding, len(sizes), 0)
    targets: Sequence[Size | None] = [None] * len(sizes)
    if output_shape:  # some exporters include the batch and channel axes
        spatial = output_shape[2:] if len(output_shape) == len(sizes) + 2 else output_shape
        targets = per_axis("output_shape", spatial, len(sizes), 0)
    elif auto_pad in _SAME:
        targets = [size * window.stride for size, window in zip(sizes, plain, strict=True)]

    def cropped(window: Window, size: Size, extra: int, target: Size | None) -> Window:
        if target is None:
            return replace(window, after=window.after - extra)
        excess = window.padded_by(0, auto_pad).extent(size) - target
        before = window.padded_by(core.max_size(excess + extra, 0), auto_pad).before
        return replace(window, before=before, after=excess - before)

    return list(map(cropped, plain, sizes, extras, targets))


def tap_positions(axes: Sequence[Window], counts: Sequence[Size]) -> list[Value]:
    """The element that each tap reads along each axis, shaped to broadcast to [*taps, *counts]."""
    rank = len(axes)
    return [
        core.unsqueeze(window.positions(count), core.without(range(2 * rank), [axis, rank + axis]))
        for axis, (window, count) in enumerate(zip(axes, counts, strict=True))
    ]
