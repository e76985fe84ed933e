"""The kernel for matrix products and convolutions, also grouped and transposed ones.

A row is a pixel of the result, and is read from the image in place. A task takes a chunk of rows that stays
in cache through some panels of the weights, and fetches each panel while it works on the one before.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from onnx2jax.core.dtypes import INT8, INT64
from onnx2jax.core.kernels.ops import Product, Slide
from onnx2jax.core.kernels.views import Run, Runs, merged
from onnx2jax.lowering.kernels.formulas import cost
from onnx2jax.lowering.kernels.ir import Bit, Index, ceil_div, digits, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.tiles import Prefetch, Tile, first_column, has_real_row, tile_rows, unrolled
from onnx2jax.lowering.kernels.vectors import Pointer

_SMALL_WEIGHTS = 2**14  # bytes that stay in the first-level cache, so that whole rows are written in turn
_MIN_CHUNK = 96  # rows; with fewer, the weights would be fetched too often
_MAX_CHUNK = 1024


@dataclass(frozen=True)
class Blocking:
    """How a product's tiles and panels are shared among tasks."""

    height: int
    rows: int
    chunk: int  # the tiles of a task
    panels: int
    part: int  # the panels of a task
    by_rows: bool  # whether neighbouring tasks, which one core takes, share their rows rather than panels

    @staticmethod
    def of(
        plan: Plan, height: int, rows: int, panels: int, sizes: tuple[int, int, int], work: float
    ) -> "Blocking":
        """`sizes` has the bytes of a row, of a panel, and of the cache."""
        (row_bytes, panel_bytes, cache), tiles, wanted = (
            sizes,
            ceil_div(rows, height),
            plan.wanted_tasks(work),
        )
        chunks = ceil_div(rows, min(max(cache * 3 // 8 // row_bytes, _MIN_CHUNK), _MAX_CHUNK))
        by_rows = rows * row_bytes > panels * panel_bytes
        if panels * panel_bytes <= cache // 4:
            chunks = max(chunks, wanted)
        part = ceil_div(panels, ceil_div(wanted, min(chunks, tiles)))
        chunks = max(chunks, ceil_div(wanted, 2 * ceil_div(panels, part)))
        return Blocking(height, rows, ceil_div(tiles, chunks), panels, part, by_rows)

    @property
    def tiles(self) -> int:
        return ceil_div(self.rows, self.height)

    @property
    def counts(self) -> tuple[int, int]:
        return ceil_div(self.tiles, self.chunk), ceil_div(self.panels, self.part)

    def ranges(self, index: Index) -> tuple[tuple[Index, Index], tuple[Index, Index]]:
        """The tiles and the panels of a task."""
        chunk, part = digits(index, self.counts) if self.by_rows else digits(index, self.counts[::-1])[::-1]
        tile, panel = chunk * self.chunk, part * self.part
        return (tile, least(tile + self.chunk, self.tiles)), (panel, least(panel + self.part, self.panels))

    def first_row(self, tile: Index) -> Index:
        """The last tile overlaps the one before it, and writes the same results again."""
        return least(tile * self.height, self.rows - self.height)


class _Pixels:
    """Finds the rows of a product in an image that needs no padding."""

    def __init__(self, task: Task, op: Product, height: int) -> None:
        self.task, self.op, self.height = task, op, height
        self.word = 4 // op.x.dtype.itemsize
        axes = list(zip(op.slides, op.x.steps, strict=False))
        rows = merged([*op.x.rows, *(Run(s.results, s.stride * step) for s, step in axes)])
        self._view = replace(op.x, rows=rows, start=op.x.start - sum(s.before * step for s, step in axes))
        taps = [Run(s.taps, s.dilation * step) for s, step in axes]
        *outer, last = merged([*taps, Run(op.depth, op.x.steps[-1] * self.word)]) or [Run(1, 0)]
        self.runs = (*outer, *self._unrolled(last, 7 if last.size <= 7 else 4))

    def _unrolled(self, run: Run, limit: int) -> Runs:
        """Unrolled, sums of 16-bit products would be reordered, and no longer fit in the registers."""
        return unrolled(*run, 1 if self.word == 2 else limit)

    def result_row(self, tile: Index, first: Index, r: Index) -> Index:
        return first + r

    def add_products(
        self,
        sums: Tile,
        tile: Index,
        first: Index,
        shift: Index,
        weights: Pointer,
        span: tuple[Index, Index],
        ahead: Prefetch | None,
    ) -> None:
        """Adds the products of the tile that starts at the row `first`, for a `span` of the first run."""
        rows = [x + shift for x in self.task.rows(self._view, first, self.height)]
        sums.add_products(rows, weights, self.runs, span, ahead)


class _PaddedPixels(_Pixels):
    """Finds the rows through a table, with the address that each row reads for each tap, or that of zeros.

    A transposed convolution has a task for each *phase*: the results whose positions have equal remainders
    by the strides, and so use the same taps.
    """

    def __init__(
        self, task: Task, op: Product, blocking: Blocking, tiles: tuple[Index, Index], phase: Index
    ) -> None:
        super().__init__(task, op, blocking.height)
        self._taps, self._first_tile = [s.taps for s in op.slides], tiles[0]
        self._phase = digits(phase, [s.stride if op.transposed else 1 for s in op.slides])
        self.runs = (Run(math.prod(self._taps), 0), *self._unrolled(Run(op.depth, self.word), 4))
        self._table = task.scratch(blocking.chunk, self.runs[0].size + 1, self.height, dtype=INT64)
        for tile in task.range(*tiles):
            for r in task.range(0, self.height):
                self._fill(self._entries(tile) + r, blocking.first_row(tile) + r)

    def _entries(self, tile: Index) -> Pointer:
        return self._table + (tile - self._first_tile) * ((self.runs[0].size + 1) * self.height)

    def _fill(self, entries: Pointer, row: Index) -> None:
        task, op = self.task, self.op
        image, *places = digits(row, [op.count, *_grid(op)])
        result = image
        for axis, s in enumerate(op.slides):
            if op.transposed:  # a phase with fewer results repeats its last one
                places[axis] = least(places[axis], (s.results - 1 - self._phase[axis]) // s.stride)
            result = result * s.results + (
                places[axis] * s.stride + self._phase[axis] if op.transposed else places[axis]
            )
        (entries + self.runs[0].size * self.height).write(result)
        zeros = task.zeros(op.groups * op.depth).address

        def fill(axis: int, tap: Index, x: Pointer, inside: Sequence[Bit]) -> None:
            if axis == len(op.slides):
                return (entries + tap * self.height).write(task.all(inside).choose(x.address, zeros))
            s = op.slides[axis]
            for k in range(s.taps) if s.taps <= 3 and axis else task.range(0, s.taps):
                if op.transposed:
                    place = places[axis] + self._reach(axis, k) // s.stride - _bias(s)
                else:
                    place = places[axis] * s.stride + k * s.dilation - s.before
                fill(
                    axis + 1,
                    tap * s.taps + k,
                    x + place * op.x.steps[axis],
                    [*inside, task.inside(place, s.size)],
                )

        fill(0, 0, task.row(op.x, image), [])

    def _reach(self, axis: int, k: Index) -> Index:
        """How far a tap's input lies from its result, in strides and `_bias` more, times the stride."""
        s = self.op.slides[axis]
        return self._phase[axis] + (s.before + _bias(s) * s.stride) - k * s.dilation

    def result_row(self, tile: Index, first: Index, r: Index) -> Index:
        if not self.op.transposed:
            return first + r
        return (self._entries(tile) + (self.runs[0].size * self.height + r)).read()

    def add_products(
        self,
        sums: Tile,
        tile: Index,
        first: Index,
        shift: Index,
        weights: Pointer,
        span: tuple[Index, Index],
        ahead: Prefetch | None,
    ) -> None:
        task, op, table = self.task, self.op, self._entries(tile)
        for tap in task.range(*span, 1, sums.sums):
            places = enumerate(digits(tap, self._taps)) if op.transposed else ()
            is_used = task.all([task.equal(self._reach(i, k) % op.slides[i].stride, 0) for i, k in places])
            with task.when(is_used, sums.sums):
                entries = table + tap * self.height
                rows = [Pointer.at((entries + r).read(), op.x.dtype) + shift for r in range(self.height)]
                own = ahead and Prefetch(ahead.start + tap * (op.depth * ahead.size), ahead.size)
                sums.add_products(
                    rows, weights + tap * (op.depth * self.word * sums.width), self.runs[1:], None, own
                )


def _bias(s: Slide) -> int:
    """So many strides make every tap's reach positive."""
    return ceil_div(s.taps * s.dilation + abs(s.before), s.stride)


def _grid(op: Product) -> list[int]:
    """The number of results along each axis, in one phase."""
    return [ceil_div(s.results, s.stride) if op.transposed else s.results for s in op.slides]


def write_product(op: Product, plan: Plan) -> None:
    weights, cache, word = op.weights, op.processor.cache_bytes, 4 // op.x.dtype.itemsize
    rows, depth = op.count * math.prod(_grid(op)), op.depth * math.prod(s.taps for s in op.slides)
    phases = math.prod(s.stride for s in op.slides) if op.transposed else 1
    panels, step_bytes = op.groups * weights.count, weights.width * word * weights.dtype.itemsize
    work = rows * panels * weights.width // op.processor.lanes * (depth + phases * cost(op.finish))
    row_bytes = (
        4
        * op.depth
        * op.groups
        * (1 if op.transposed else math.prod(min(s.stride, s.taps) for s in op.slides))
    )
    height = tile_rows(op.processor, weights.width, rows, spare=2 if word == 2 else 1)
    blocking = Blocking.of(plan, height, rows, panels, (row_bytes, depth * step_bytes, cache), work / phases)

    with plan.tasks(math.prod(blocking.counts) * phases) as task:
        index, phase = digits(task.index, (math.prod(blocking.counts), phases))
        tiles, own_panels = blocking.ranges(index)
        if op.transposed or any(s.is_padded for s in op.slides):
            pixels: _Pixels = _PaddedPixels(task, op, blocking, tiles, phase)
        else:
            pixels = _Pixels(task, op, height)
        # A long sum goes in blocks, so that the block of a panel stays in cache for all the tiles.
        length = pixels.runs[0].size
        block = ceil_div(length, ceil_div(depth * step_bytes, cache // 4) if blocking.chunk > 1 else 1)
        partial = task.scratch(blocking.chunk * (block < length), height, weights.width)
        is_large = panels * depth * step_bytes > cache // 4

        def multiply(tile: Index, panel: Index, start: Index) -> None:
            (group, number), first = digits(panel, (op.groups, weights.count)), blocking.first_row(tile)
            sums, source = (
                Tile(task, height, weights.width, op.x.dtype),
                task.panel(weights, panel, depth * word),
            )
            kept = partial.viewed(sums.dtype) + (tile - tiles[0]) * (height * weights.width)
            if block < length:
                with task.when(task.integer(start) > 0, sums.sums):
                    sums.load(kept, weights.width)
            # Each tile fetches its share of the next block.
            share, steps = ceil_div(step_bytes, blocking.chunk), depth // length
            following = source.viewed(INT8) + least(start + block, length) * (steps * step_bytes)
            ahead = Prefetch(following + ((tile - tiles[0]) * block - start) * (steps * share), share)
            span, shift = (start, least(start + block, length)), group * (op.depth * word * op.x.steps[-1])
            with task.when(has_real_row(task, op.is_real, first, height), sums.sums):
                pixels.add_products(
                    sums, tile, first, shift, source, span, ahead if is_large and blocking.chunk > 1 else None
                )
            if block < length:
                with task.when(task.integer(span[1]) < length):
                    sums.store(kept, weights.width)
            with task.when(task.equal(span[1], length)):
                column = group * weights.columns + first_column(weights, number)
                live, stride = min(weights.width, weights.columns), op.groups * weights.columns
                sums.finish(op.finish, lambda r: pixels.result_row(tile, first, r), column, live, stride)

        if panels * depth * step_bytes <= _SMALL_WEIGHTS:
            for tile in task.range(*tiles):
                for panel in task.range(*own_panels):
                    multiply(tile, panel, 0)
        else:
            for panel in task.range(*own_panels):
                for start in task.range(0, length, block):
                    for tile in task.range(*tiles):
                        multiply(tile, panel, start)
