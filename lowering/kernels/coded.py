"""The kernel for products by quantized weights, whose activations stay in float32.

For a few rows it unpacks in registers, and so reads only the codes from memory. For more, it unpacks a block
of a panel into the cache, and multiplies that as any other weight.
"""

from collections.abc import Iterator
from functools import partial, reduce
from operator import add

from onnx2jax.core.dtypes import INT8
from onnx2jax.core.kernels.ops import CodedProduct, Panels
from onnx2jax.core.packed import WORD_BITS
from onnx2jax.lowering.kernels.ir import Index, ceil_div, least
from onnx2jax.lowering.kernels.plans import LINE, Plan, Task
from onnx2jax.lowering.kernels.product import Blocking
from onnx2jax.lowering.kernels.tiles import Tile, first_column, has_real_row, tile_rows, unrolled
from onnx2jax.lowering.kernels.vectors import Pointer, Vector, first_lanes, floats, full

_AHEAD = 2048  # bytes, from the codes in use to those being fetched


class _Block:
    """The rows of one panel that share their scales."""

    def __init__(self, task: Task, op: CodedProduct, panel: Index, number: Index) -> None:
        self.task, self.op, self.per_word = task, op, WORD_BITS // op.bits
        self._place = panel * (op.depth // op.block) + number

    def part(self, weights: Panels) -> list[Vector]:
        places = range(0, self.op.words.width, self.task.lanes)
        if weights.width == 1:
            return [self.task.panel(weights, 0, 0).splat()] * len(places)
        return [(self.task.panel(weights, self._place, 1) + i).load() for i in places]

    def fields(self, word: Index) -> Iterator[list[Vector]]:
        """The codes of each row that a word holds, as floats. They are masked in place: see `_units`."""
        task, op, mask = self.task, self.op, 2**self.op.bits - 1
        source = task.panel(op.words, self._place, op.block // self.per_word) + word * op.words.width
        for i in range(0, 4 * op.words.width, LINE):
            (source.viewed(INT8) + (_AHEAD + i)).prefetch()
        words = [(source + i).load() for i in range(0, op.words.width, task.lanes)]
        for shift in range(0, WORD_BITS, op.bits):
            is_top = shift + op.bits == WORD_BITS
            codes = (x.apply("lshr", shift) if is_top else x.apply("and", mask << shift) for x in words)
            yield [x.cast("sitofp", "float") for x in codes]


def _units(bits: int) -> list[float]:
    """The power of two that turns each field of a word into its code. Only the top one has been shifted."""
    return [*(0.5**shift for shift in range(0, WORD_BITS - bits, bits)), 1]


def _finish(op: CodedProduct, sums: Tile, first: Index, panel: Index) -> None:
    words = op.words
    sums.finish(
        op.finish,
        partial(add, first),
        first_column(words, panel),
        min(words.width, words.columns),
        words.columns,
    )


def _scaled_rows(task: Task, op: CodedProduct) -> tuple[Pointer, Pointer]:
    """Copies the rows with each element times the unit of its field, and adds up each of their blocks."""
    scaled, sums = task.scratch(op.count, op.depth), task.scratch(op.count, op.depth // op.block)
    units = _units(op.bits) * task.lanes
    for r in task.range(0, op.count):
        for number in task.range(0, op.depth // op.block):
            total = [full(task, 0)]
            for start in task.range(0, op.block, period := max(task.lanes, WORD_BITS // op.bits), total):
                for i in range(0, min(period, op.block), task.lanes):
                    at, live = number * op.block + start + i, min(task.lanes, op.block)
                    x = (task.row(op.x, r) + at).load(live)
                    (scaled + (r * op.depth + at)).store(x * floats(task, units[i:]), live)
                    total[0] += x if live == task.lanes else first_lanes(task, live).choose(x, 0)
            (sums + (r * (op.depth // op.block) + number)).store(total[0].reduce(add), 1)
    return scaled, sums


def _few_rows(op: CodedProduct, plan: Plan) -> None:
    """Each weight takes a mask, a conversion and a product. Zeros and offsets meet only a block's sum."""
    width, panels, blocks = op.words.width, op.words.count, op.depth // op.block
    part = ceil_div(panels, plan.wanted_tasks(op.depth * panels * width // op.processor.lanes * op.count))
    with plan.tasks(ceil_div(panels, part)) as task:
        rows, row_sums = _scaled_rows(task, op)
        for panel in task.range(start := task.index * part, least(start + part, panels)):
            totals = Tile(task, op.count, width)
            for number in task.range(0, blocks, 1, totals.sums):
                # One row has two sets of sums that take turns, so that a step need not wait for the last.
                block, sums = _Block(task, op, panel, number), Tile(task, max(op.count, 2), width)
                for word in task.range(0, op.block // block.per_word, 1, sums.sums, is_tight=True):
                    here = rows + (number * op.block + word * block.per_word)
                    for i, codes in enumerate(block.fields(word)):
                        sums.add_outer_product([here + (r * op.depth + i) for r in range(op.count)], codes)
                        sums.sums[:] = sums.sums[len(totals.sums) :] + sums.sums[: len(totals.sums)]
                zeros, scales = block.part(op.zeros), block.part(op.scales)
                for i, total in enumerate(totals.sums):
                    (r, v), own = divmod(i, totals.across), reduce(add, sums.sums[i :: len(totals.sums)])
                    size = (row_sums + (r * blocks + number)).splat()
                    total = (-zeros[v]).fma(size, own).fma(scales[v], total)
                    totals.sums[i] = block.part(op.offsets)[v].fma(size, total) if op.offsets else total
            _finish(op, totals, 0, panel)


def _unpack(task: Task, op: CodedProduct, panel: Index, target: Pointer) -> None:
    """Writes a panel as floats."""
    for number in task.range(0, op.depth // op.block):
        block = _Block(task, op, panel, number)
        zeros, scales, offsets = (
            block.part(op.zeros),
            block.part(op.scales),
            op.offsets and block.part(op.offsets),
        )
        for word in task.range(0, op.block // block.per_word):
            row = target + (number * op.block + word * block.per_word) * op.words.width
            for i, (codes, unit) in enumerate(zip(block.fields(word), _units(op.bits), strict=True)):
                for v, x in enumerate(codes):
                    weight = x.fma(unit, -zeros[v]) * scales[v]
                    (row + (i * op.words.width + v * task.lanes)).store(
                        weight + offsets[v] if offsets else weight
                    )


def _many_rows(op: CodedProduct, plan: Plan) -> None:
    width, panels, cache = op.words.width, op.words.count, op.processor.cache_bytes
    height, work = (
        tile_rows(op.processor, width, op.count),
        op.count * op.depth * panels * width / op.processor.lanes,
    )
    # Unpacking is repeated for each chunk of rows, so the weights count as large and the chunks are long.
    blocking = Blocking.of(plan, height, op.count, panels, (op.depth, cache, cache), work)
    with plan.tasks(blocking.counts[0] * blocking.counts[1]) as task:
        (tiles, own_panels), weights = blocking.ranges(task.index), task.scratch(op.depth, width)
        for panel in task.range(*own_panels):
            _unpack(task, op, panel, weights)
            for tile in task.range(*tiles):
                first, sums = blocking.first_row(tile), Tile(task, height, width)
                with task.when(has_real_row(task, op.is_real, first, height), sums.sums):
                    sums.add_products(task.rows(op.x, first, height), weights, unrolled(op.depth, 1))
                _finish(op, sums, first, panel)


def write_coded_product(op: CodedProduct, plan: Plan) -> None:
    fits = (op.count + 2) * op.words.width // op.processor.lanes < op.processor.registers - 2
    is_even = op.block % op.processor.lanes == 0 or op.block < op.processor.lanes
    (_few_rows if fits and is_even else _many_rows)(op, plan)
