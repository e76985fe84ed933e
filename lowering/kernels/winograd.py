"""The kernel for 3×3 convolutions by Winograd's method, F(4×4, 3×3).

A task transforms a block of 6×6 patches, multiplies each of the 36 places by its own matrix, and transforms
the products into 4×4 pixels of the result. The block never leaves the cache.
"""

import math
import operator
from collections.abc import Sequence

from onnx2jax.core.dtypes import INT8, INT64
from onnx2jax.core.kernels.ops import WINOGRAD_POINTS, Winograd
from onnx2jax.lowering.kernels.formulas import vectors
from onnx2jax.lowering.kernels.ir import Bit, Index, ceil_div, digits, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.tiles import Prefetch, Tile, finish_row, first_column, tile_rows, unrolled
from onnx2jax.lowering.kernels.vectors import Pointer, Vector, first_lanes, full

_A, _B = WINOGRAD_POINTS
_MAX_CONTRAST = 64  # between the sizes of a patch's pixels; in trained networks it mostly stays below 20
_MIN_BLOCK = 24  # patches; with fewer, the weights would be fetched too often


def _spread(d: Sequence[Vector]) -> list[Vector]:
    """Transforms six inputs along one axis."""

    def end(x: Vector, y: Vector, z: Vector) -> Vector:
        return x.fma((_A * _B) ** 2, y.fma(-(_A**2) - _B**2, z))

    pairs = []
    for point, other in ((_A, _B), (_B, _A)):
        even, odd = d[2].fma(-(other**2), d[4]), d[1].fma(-(other**2), d[3])
        pairs += [odd.fma(point, even), odd.fma(-point, even)]
    return [end(*d[0::2]), *pairs, end(*d[1::2])]


def _gathered(m: Sequence[Vector]) -> list[Vector]:
    """Transforms six products along one axis into four results."""
    sums, gaps = (m[1] + m[2], m[3] + m[4]), (m[1] - m[2], m[3] - m[4])
    return [
        m[0] + sums[0] + sums[1],
        gaps[0].fma(_A, gaps[1] * _B),
        sums[0].fma(_A**2, sums[1] * _B**2),
        gaps[0].fma(_A**3, gaps[1].fma(_B**3, m[5])),
    ]


class _Patch:
    """The 6×6 pixels of the padded image from which 4×4 of the result are made."""

    def __init__(self, task: Task, op: Winograd, index: Index) -> None:
        self.task, self.op = task, op
        self.image, y, x = digits(index, (op.count, *(ceil_div(s.results, 4) for s in op.slides)))
        self.corner, self._start = (4 * y, 4 * x), task.row(op.x, self.image)

    def pixel(self, i: Index, j: Index) -> tuple[Pointer, Bit]:
        """The address of a pixel's channels, and whether it lies inside the image."""
        task, op = self.task, self.op
        y, x = (start + k - s.before for start, k, s in zip(self.corner, (i, j), op.slides, strict=True))
        inside = task.inside(y, op.slides[0].size) & task.inside(x, op.slides[1].size)
        return inside.choose(
            self._start + (y * op.x.steps[0] + x * op.x.steps[1]), task.zeros(op.depth)
        ), inside

    def transform(self, target: Pointer, stride: int) -> Bit:
        """Writes the 36 positions `stride` apart, and tells whether the pixels are finite and of like sizes.

        A pixel's size is its sum of squares. One of all zeros, as in a masked region, counts as one of ones.
        """
        task, depth = self.task, self.op.depth
        extremes = [full(task, math.inf), full(task, 0)]
        for j in task.range(0, 6, 1, extremes):
            pixels, squares = [self.pixel(i, j) for i in range(6)], [full(task, 0)] * 6
            for channel, live in vectors(task, depth, squares):
                xs = [(source + channel).load(live) for source, _ in pixels]
                xs = xs if live == task.lanes else [first_lanes(task, live).choose(x, 0) for x in xs]
                squares[:] = [x.fma(x, total) for x, total in zip(xs, squares, strict=True)]
                for line, x in enumerate(_spread(xs)):
                    (target + (j * stride + channel) + 6 * line * stride).store(x)
            for total, (_, inside) in zip(squares, pixels, strict=True):
                size = total.reduce(operator.add)
                counted = inside.choose(size.compare("eq", 0).choose(size.of(depth), size), extremes[0])
                largest = (size * 0 + extremes[1]).at_least(size)  # the product by 0 keeps a NaN
                extremes[:] = extremes[0].at_most(counted), largest
        for i in task.range(0, 6):
            for channel in task.range(0, depth, task.lanes):
                places = [target + (i * (6 * stride) + channel) + j * stride for j in range(6)]
                for place, x in zip(places, _spread([place.load() for place in places]), strict=True):
                    place.store(x)
        return (extremes[1] < extremes[0] * _MAX_CONTRAST**2).first()

    def transform_back(self, products: Pointer, stride: int) -> None:
        """Leaves the result's pixel (i, j) at the position 6i + j of the products."""
        task = self.task
        for count, outer, inner in ((6, stride, 6 * stride), (4, 6 * stride, stride)):
            for k in task.range(0, count):
                for column in task.range(0, self.op.weights.width, task.lanes):
                    places = [products + (k * outer + column) + i * inner for i in range(6)]
                    for place, y in zip(places, _gathered([place.load() for place in places]), strict=False):
                        place.store(y)

    def convolve(self, panel: Index, target: Pointer, stride: int) -> None:
        """Leaves the same as `transform_back` does, by plain sums."""
        task, op = self.task, self.op
        for index in task.range(0, 16):
            (i, j), sums = digits(index, (4, 4)), Tile(task, 1, op.weights.width)
            for tap in task.range(0, 9, 1, sums.sums):
                weights = task.panel(op.weights, panel * 9 + tap, op.depth)
                sums.add_products(
                    [self.pixel(i + tap // 3, j + tap % 3)[0]], weights, unrolled(op.depth, 1, 1)
                )
            sums.store(target + (6 * i + j) * stride, 0)

    def finish(self, panel: Index, source: Pointer, stride: int) -> None:
        task, op, (down, across), (y, x) = self.task, self.op, self.op.slides, self.corner
        column, live = first_column(op.weights, panel), min(op.weights.width, op.weights.columns)
        for i in task.range(0, least(4, down.results - y)):
            for j in task.range(0, least(4, across.results - x)):
                row = (self.image * down.results + y + i) * across.results + x + j
                sums = [(source + ((6 * i + j) * stride + n)).load() for n in range(0, live, task.lanes)]
                finish_row(task, op.finish, sums, row, column, live, op.weights.columns)


def write_winograd(op: Winograd, plan: Plan) -> None:
    lanes, width, panels, cores = op.processor.lanes, op.weights.width, op.weights.count, op.processor.cores
    count, depth = (
        op.count * math.prod(ceil_div(s.results, 4) for s in op.slides),
        ceil_div(op.depth, lanes) * lanes,
    )
    fitting = op.processor.cache_bytes // 2 // (36 * 4 * (depth + width))
    blocks = ceil_div(count, max(fitting, _MIN_BLOCK))
    parts = min(panels, cores) if blocks < 2 * cores and panels > 1 else 1  # each part transforms the patches
    blocks = ceil_div(blocks * parts, cores) * cores // parts
    height = tile_rows(op.processor, width, ceil_div(count, blocks))
    tiles, part = ceil_div(ceil_div(count, blocks), height), ceil_div(panels, parts)
    size = min(tiles * height, count)
    # The extra vector keeps the 36 positions from falling into the same sets of the cache.
    gap, product_gap = size * depth + 16, size * width + 16
    counts = ceil_div(panels, part), ceil_div(count, size)

    with plan.tasks(math.prod(counts)) as task:
        own, block = digits(task.index, counts)
        first, real = block * size, least(size, count - block * size)
        inputs, products, is_even = (
            task.scratch(36, gap),
            task.scratch(36, product_gap),
            task.scratch(size, dtype=INT64),
        )
        for i in task.range(0, real):
            holds = _Patch(task, op, first + i).transform(inputs + i * depth, gap)
            (is_even + i).write(holds.choose(task.integer(1), task.integer(0)))
        for panel in task.range(own * part, least((own + 1) * part, panels)):
            for position in task.range(0, 36):
                weights, share = (
                    task.panel(op.transformed, panel * 36 + position, op.depth),
                    ceil_div(4 * width, tiles),
                )
                following = (weights + op.depth * width).viewed(INT8)
                for tile in task.range(0, (real + height - 1) // height):
                    row, sums = least(tile * height, size - height), Tile(task, height, width)
                    source = inputs + (position * gap + row * depth)
                    rows, ahead = (
                        [source + r * depth for r in range(height)],
                        following + tile * (share * op.depth),
                    )
                    sums.add_products(rows, weights, unrolled(op.depth, 1), None, Prefetch(ahead, share))
                    sums.store(products + (position * product_gap + row * width), width)
            for i in task.range(0, real):
                patch, place, holds = (
                    _Patch(task, op, first + i),
                    products + i * width,
                    (is_even + i).read() > 0,
                )
                with task.when(holds):
                    patch.transform_back(place, product_gap)
                with task.when(~holds):
                    patch.convolve(panel, place, product_gap)
                patch.finish(panel, place, product_gap)
