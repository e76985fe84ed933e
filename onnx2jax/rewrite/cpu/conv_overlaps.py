"""A convolution as a product for each tap, over only the pixels where that tap lies inside the image.

It pays where windows are mostly padding, as with the wide dilations of segmentation networks.
"""

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Conv, Value


class Overlap(NamedTuple):
    """The stretch of one axis where a tap of the kernel lies inside the image.

    Through `tap`, the `size` results from `written` on see the `size` pixels from `read` on.
    """

    tap: int
    read: int
    written: int
    size: int


def overlaps(op: Conv, space: Sequence[int], window: Sequence[int]) -> list[tuple[Overlap, ...]]:
    """The overlaps along all axes, for each tap that ever lies inside the image. It assumes stride 1."""

    def along(size: int, taps: int, dilation: int, low: int, high: int) -> Iterator[Overlap]:
        results = size + low + high - (taps - 1) * dilation
        for tap in range(taps):
            shift = tap * dilation - low
            first, end = max(-shift, 0), min(size - shift, results)
            if first < end:
                yield Overlap(tap, first + shift, first, end - first)

    axes = zip(space, window, op.dilations, op.pads, strict=True)
    return list(itertools.product(*(along(*axis, *core.static(pads)) for *axis, pads in axes)))


def by_overlaps(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    def term(axes: Sequence[Overlap]) -> Value:
        taps = tuple(axis.tap for axis in axes)
        seen = x[(slice(None), *(slice(axis.read, axis.read + axis.size) for axis in axes))]
        pads = ((x.written, n - x.written - x.size) for x, n in zip(axes, shape[1:-1], strict=True))
        return core.stored(core.pad(seen @ kernel[taps], [(0, 0), *pads, (0, 0)]))

    terms = map(term, overlaps(op, core.static(x.shape[1:-1]), core.static(kernel.shape[:-2])))
    return reduce(Value.__add__, terms, core.full(shape, 0, x.dtype))
