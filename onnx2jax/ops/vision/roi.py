"""Pooling regions of interest into a fixed grid of bins: RoiAlign and MaxRoiPool.

How many elements a bin reads depends on the data, yet the program must be static and differentiable.
So a scan visits the regions, and each takes the first of a few branches with room for its bins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Size, Value, dtypes
from onnx2jax.ops.registry import operator
from onnx2jax.ops.vision.interpolation import clamped_index, neighbours
from onnx2jax.ops.windows.geometry import per_axis

_ROOMS = (2, 8)

# At most size + 3 samples of a bin fall on an axis. The other 4 leave room for a miss at each end.
_SPARE_SAMPLES = 7


@dataclass(frozen=True)
class _Bins:
    """The elements that each bin reads along one axis, and their weights, all as [bins, taps]."""

    index: Value
    weight: Value | None = None
    counts: Value | None = None  # False for a spare tap, or one off the image, which must not pass on a NaN

    def reduce(self, name: core.ReduceName, taps: Value, axis: int) -> Value:
        if self.counts is not None:
            taps = core.where(core.broadcast_to(self.counts, taps.shape, [axis, axis + 1]), taps, 0)
        if self.weight is not None:
            taps = taps * core.broadcast_to(self.weight, taps.shape, [axis, axis + 1])
        return core.reduce(name, taps, axis + 1)


def _pool(name: core.ReduceName, images: Value, image: Value, rows: _Bins, columns: _Bins) -> Value:
    """Pools one of the channels-last `images` into [rows, columns, channels], an axis at a time."""
    strips = rows.reduce(name, core.gather(images, [image, rows.index]), 0)
    return columns.reduce(name, core.gather(strips, [columns.index], 1, in_range=True), 1)


def _with_room(needed: Value, pool: Callable[[int | None], Value], rooms: Sequence[int] = _ROOMS) -> Value:
    """Branches to `pool(room)` for the first of `rooms` that is at least `needed`, or else `pool(None)`."""
    if not rooms:
        return pool(None)
    return core.cond(
        needed <= rooms[0], lambda: [pool(rooms[0])], lambda: [_with_room(needed, pool, rooms[1:])]
    )[0]


def _each_region(x: Value, image: Value, boxes: Value, pool: Callable[[Value, Value, Value], Value]) -> Value:
    """Scans `pool(images, image, box)` over the regions, and gives [regions, channels, rows, columns]."""
    images, count = core.moveaxis(core.widen(x), 1, -1), boxes.shape[0]
    boxes = core.reshape(boxes, (count, 4))  # its declared width may be symbolic
    image = core.check_index(image, x.shape[0], "the batch index")
    (pooled,) = core.scan(lambda *region: [pool(images, *region)], [], [image, boxes], count)
    return core.convert(core.moveaxis(pooled, -1, 1), x.dtype)


def _sampled_bins(
    start: Value, width: Value, count: Value, bins: int, size: Size, room: Size, average: bool
) -> _Bins:
    """Bins of `width` from `start`, each with `count` evenly spaced samples, of which `room` are read."""
    edges = (start + core.iota(bins, start.dtype) * width)[:, None]
    parts = core.maximum(count, 1)
    skipped = core.floor((-1 - edges) * parts / core.maximum(width, 1)) - 2
    number = core.where(count > room, core.maximum(skipped, 0), 0) + core.iota(room, start.dtype)
    coordinate = edges + (core.minimum(number, parts - 1) + 0.5) * width / parts
    # Spare room repeats the last sample, which leaves a maximum as it is.
    counted = (coordinate >= -1) & (coordinate <= size) & (number < count if average else count > 0)
    taps = neighbours(core.clip(coordinate, 0, size - 1), "linear")
    weight = core.concat([core.where(counted, tap.weight, 0) for tap in taps], 1)
    index = core.concat([clamped_index(tap.position, size) for tap in taps], 1)
    return _Bins(index, weight / parts if average else weight, core.concat([counted] * len(taps), 1))


@operator("RoiAlign", since=16)
def roi_align(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """As in ONNX's own tests, "max" takes the greatest weighted neighbour, not the greatest sample."""
    core.check_choice("mode", mode, ("avg", "max"))
    transform = coordinate_transformation_mode
    core.check_choice("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    if sampling_ratio < 0:
        raise InvalidModelError(f"sampling_ratio is {sampling_ratio}, but must not be negative")
    core.check_rank("the input", x, 4)
    core.check_rank("batch_indices", batch_indices, 1)
    core.check_shape("rois", rois, (batch_indices.shape[0], 4))
    shape = per_axis("the output's size", (output_height, output_width), 2, 1)

    def pool_region(images: Value, image: Value, box: Value) -> Value:
        left, top, right, bottom = core.unstack(box)
        lengths = [bottom - top, right - left]
        if transform == "output_half_pixel":
            lengths = [core.maximum(length, 1) for length in lengths]
        widths = [length / bins for length, bins in zip(lengths, shape, strict=True)]
        counts = [
            core.constant(sampling_ratio, box.dtype) if sampling_ratio else core.ceil(w) for w in widths
        ]

        def pool(room: int | None) -> Value:
            rows, columns = (
                _sampled_bins(start, width, count, bins, size, room or size + _SPARE_SAMPLES, mode == "avg")
                for start, width, count, bins, size in zip(
                    (top, left), widths, counts, shape, x.shape[2:], strict=True
                )
            )
            return _pool("sum" if mode == "avg" else "max", images, image, rows, columns)

        return pool(sampling_ratio) if sampling_ratio else _with_room(core.maximum(*counts), pool)

    boxes = core.widen(rois) * spatial_scale - (0.5 if transform == "half_pixel" else 0)
    return _each_region(x, batch_indices, boxes, pool_region)


@operator("RoiAlign", since=10)
def roi_align_10(
    x: Value,
    rois: Value,
    batch_indices: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    """Before opset 16 the regions are not shifted by half an element."""
    return roi_align(
        x,
        rois,
        batch_indices,
        coordinate_transformation_mode="output_half_pixel",
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
    )


def _bin_spans(first: Value, last: Value, bins: int, size: Size) -> tuple[Value, Value]:
    """Where each bin starts and stops, when they share the elements from `first` to `last`."""
    width = core.maximum(last - first + 1, 1) / bins
    i = core.iota(bins, first.dtype)
    start, stop = core.floor(i * width) + first, core.ceil((i + 1) * width) + first
    return core.clip(start, 0, size), core.clip(stop, 0, size)


def _whole_bins(start: Value, stop: Value, size: Size, room: Size) -> _Bins:
    """Bins that read each element from `start` to `stop`, and repeat the last one to fill `room`."""
    position = core.minimum(start[:, None] + core.iota(room, start.dtype), stop[:, None] - 1)
    return _Bins(clamped_index(position, size))


@operator("MaxRoiPool")
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    """A bin that lies off the image gives 0."""
    core.check_rank("the input", x, 4)
    core.check_rank("rois", rois, 2)
    core.check_shape("rois", rois, (rois.shape[0], 5))
    shape, sizes = per_axis("pooled_shape", pooled_shape, 2, 1), x.shape[2:]

    def pool_region(images: Value, image: Value, box: Value) -> Value:
        left, top, right, bottom = core.unstack(box)
        spans = list(map(_bin_spans, (top, left), (bottom, right), shape, sizes))
        heights, widths = (stop - start for start, stop in spans)

        def pool(room: int | None) -> Value:
            rows, columns = (
                _whole_bins(*span, size, room or size) for span, size in zip(spans, sizes, strict=True)
            )
            return _pool("max", images, image, rows, columns)

        pooled = _with_room(core.reduce_max(core.concat([heights, widths], 0)), pool)
        return core.where((heights > 0)[:, None, None] & (widths > 0)[:, None], pooled, 0)

    corners = core.widen(rois[:, 1:]) * spatial_scale
    boxes = core.unary("sign", corners) * core.floor(abs(corners) + 0.5)
    return _each_region(x, core.convert(rois[:, 0], dtypes.INT32), boxes, pool_region)
