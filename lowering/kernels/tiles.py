"""The register tile that every product is made of: a few rows times a few vectors of columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx2jax.core.dtypes import FLOAT32, INT32, DType
from onnx2jax.core.kernels.formulas import Formula
from onnx2jax.core.kernels.ops import Panels, Processor
from onnx2jax.core.kernels.views import Run, Runs, View
from onnx2jax.lowering.kernels.formulas import Row, cost
from onnx2jax.lowering.kernels.ir import Bit, Index, ceil_div, least
from onnx2jax.lowering.kernels.plans import LINE, Task
from onnx2jax.lowering.kernels.vectors import Pointer, Vector, full

_MAX_ROWS = 12  # each may need a general register for its address
_MAX_UNROLLED = 200  # instructions, up to which a tile's sums are finished where they are


def tile_rows(processor: Processor, width: int, rows: int, spare: int = 1) -> int:
    """The height of a tile that fits in the registers, and wastes the least on `rows` rows."""
    across = width // processor.lanes
    limit = min((processor.registers - across - spare) // across, _MAX_ROWS, rows)
    return min(range(limit, limit // 2, -1), key=lambda height: ceil_div(rows, height) * (height + 0.4))


def first_column(weights: Panels, panel: Index) -> Index:
    return least(panel * weights.width, max(weights.columns - weights.width, 0))


def has_real_row(task: Task, is_real: View | None, first: Index, height: int) -> Bit:
    """Whether any of a tile's rows is not padding."""
    if is_real is None:
        return task.all([])
    return task.integer(sum((flag.read() for flag in task.rows(is_real, first, height)), start=0)) > 0


@dataclass(frozen=True)
class Prefetch:
    """Memory to fetch during a product: `size` bytes for each step of the sum, from `start` on."""

    start: Pointer
    size: int


class Tile:
    """The sums of `height` rows and `width` columns, in registers."""

    def __init__(self, task: Task, height: int, width: int, dtype: DType = FLOAT32) -> None:
        self.task, self.height, self.width, self.across = task, height, width, width // task.lanes
        self.dtype = FLOAT32 if dtype.kind == "f" else INT32
        self.sums = [full(task, 0, "float" if dtype.kind == "f" else "i32")] * (height * self.across)

    def load(self, source: Pointer, stride: int) -> None:
        self.sums[:] = [(source + place).load() for place in self._places(stride)]

    def store(self, target: Pointer, stride: int) -> None:
        for x, place in zip(self.sums, self._places(stride), strict=True):
            (target + place).store(x)

    def _places(self, stride: int) -> list[int]:
        return [r * stride + c for r in range(self.height) for c in range(0, self.width, self.task.lanes)]

    def add_products(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        runs: Runs,
        span: tuple[Index, Index] | None = None,
        prefetch: Prefetch | None = None,
        stride: int | None = None,
    ) -> None:
        """Adds the products of the rows' elements and the weights' rows, which lie `stride` apart.

        `runs` lead through a row's elements, and the last of them is unrolled. With `span`, only that range
        of the first is taken.
        """
        stride = self.width * (4 // rows[0].dtype.itemsize) if stride is None else stride
        (size, step), *inner = runs
        if not inner:
            for i in range(0, size * prefetch.size if prefetch else 0, LINE):
                assert prefetch is not None
                (prefetch.start + i).prefetch()
            for i in range(size):
                self.add_outer_product(
                    [x + i * step for x in rows], self._weights(weights + i * stride, rows[0])
                )
            return
        steps = 1
        for run in inner:
            steps *= run.size
        for k in self.task.range(*(span or (0, size)), 1, self.sums, is_tight=len(inner) == 1):
            ahead = prefetch and Prefetch(prefetch.start + k * (steps * prefetch.size), prefetch.size)
            shift = k * step
            self.add_products(
                [x + shift for x in rows], weights + k * (steps * stride), tuple(inner), None, ahead, stride
            )

    def _weights(self, source: Pointer, x: Pointer) -> list[Vector]:
        lanes, word = self.task.lanes, 4 // x.dtype.itemsize
        places = [source + i * lanes * word for i in range(self.across)]
        if word == 2:
            return [place.raw(2 * lanes).cast("sext", "i16", 2 * lanes) for place in places]
        return [place.viewed(INT32).load() if word == 4 else place.load() for place in places]

    def add_outer_product(self, elements: Sequence[Pointer], weights: Sequence[Vector]) -> None:
        for r, element in enumerate(elements):
            x = element.viewed(self.dtype).splat()
            for i, weight in enumerate(weights, start=r * self.across):
                self.sums[i] = self._multiply_add(x, weight, self.sums[i])

    def _multiply_add(self, x: Vector, weight: Vector, total: Vector) -> Vector:
        task, bits = self.task, 32 * self.task.lanes
        if self.dtype == FLOAT32:
            return x.fma(weight, total)
        if weight.element == "i32":  # four unsigned bytes by four signed ones
            return task.call(total, f"@llvm.x86.avx512.vpdpbusd.{bits}", total, x, weight)
        name = "@llvm.x86.avx512.pmaddw.d.512" if bits == 512 else "@llvm.x86.avx2.pmadd.wd"
        return total + task.call(total, name, x.cast("bitcast", "i16", 2 * task.lanes), weight)

    def finish(
        self, formula: Formula, row: Callable[[Index], Index], column: Index, live: int, stride: int
    ) -> None:
        """Writes the formula of each row's first `live` sums to the result, whose rows lie `stride` apart.

        `row` gives the result's row for a row of the tile. A long formula is written once, in a loop.
        """
        task, lanes = self.task, self.task.lanes
        if cost(formula) * len(self.sums) <= _MAX_UNROLLED:
            for r in range(self.height):
                finish_row(task, formula, self.sums[r * self.across :], row(r), column, live, stride)
            return
        self.store(spilled := task.scratch(len(self.sums), lanes, dtype=self.dtype), self.width)
        for i in task.range(0, self.height):
            sums = [(spilled + (i * self.width + start)).load() for start in range(0, live, lanes)]
            finish_row(task, formula, sums, row(i), column, live, stride)


def finish_row(
    task: Task,
    formula: Formula,
    sums: Sequence[Vector],
    row: Index,
    column: Index,
    live: int,
    stride: int,
) -> None:
    """Writes the formula of `live` sums to a row of the result."""
    own, target = Row(task, formula, row), task.result() + (row * stride + column)
    for v, start in enumerate(range(0, live, task.lanes)):
        lanes = min(task.lanes, live - start)
        (target + start).store(own.finish(sums[v], column + start, lanes), lanes)


def unrolled(size: int, step: int, limit: int = 4) -> Runs:
    """A run as a loop, and a few steps inside it that are unrolled."""
    factor = max(n for n in range(1, limit + 1) if size % n == 0)
    return Run(size // factor, step * factor), Run(factor, step)
