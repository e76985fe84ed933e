"""A kernel's tasks, and the memory that they use."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

from onnx2jax.core.dim import static
from onnx2jax.core.dtypes import FLOAT32, DType
from onnx2jax.core.kernels.ops import Kernel, Panels
from onnx2jax.core.kernels.views import RESULT, Runs, View
from onnx2jax.lowering.kernels.ir import Code, Index, Int, ceil_div, digits
from onnx2jax.lowering.kernels.records import item
from onnx2jax.lowering.kernels.threads import MAX_WORKERS
from onnx2jax.lowering.kernels.vectors import Pointer

LINE = 64  # the bytes of a cache line
_HUGE = 2**22  # the bytes of a result that asks for huge pages, as a NumPy array of that size does
_MIN_TASK = 6000  # vector operations; a shorter task would not repay handing it to another core
_TASKS_PER_CORE = 8  # enough for the cores to end together


def offset(runs: Runs, index: Index) -> Index:
    """How far the element with a flat index lies from the first."""
    places = digits(index, [run.size for run in runs])
    return sum((place * run.step for place, run in zip(places, runs, strict=True)), start=0)


class Task(Code):
    """The function for the task number `index`. Tasks run in any order, and at the same time."""

    def __init__(self, kernel: Kernel, operands: int, name: str) -> None:
        super().__init__(name, 3, kernel.processor.lanes)
        self.processor, self.operands, self.results = kernel.processor, operands, kernel.results
        buffers, self.index, worker = self.parameters
        *self._buffers, scratch = (item(buffers, i).read() for i in range(operands + len(kernel.results) + 1))
        self.scratch_bytes = self.zero_bytes = 0
        self._scratch = scratch + worker * item(self.address_of(f"{name}.scratch"), 0).read()

    def buffer(self, operand: int, dtype: DType) -> Pointer:
        return Pointer.at(self._buffers[operand if operand >= 0 else self.operands + RESULT - operand], dtype)

    def result(self) -> Pointer:
        return self.buffer(RESULT, self.results[0].dtype)

    def row(self, view: View, row: Index) -> Pointer:
        return self.buffer(view.operand, view.dtype) + (offset(view.rows, row) + view.start)

    def rows(self, view: View, first: Index, count: int) -> list[Pointer]:
        """Consecutive rows. Those at even distances share one address register."""
        if len(view.rows) != 1:
            return [self.row(view, first + r) for r in range(count)]
        return self.row(view, first).apart(view.rows[0].step, count)

    def panel(self, weights: Panels, number: Index, size: int) -> Pointer:
        """The start of a panel, each of whose columns has `size` elements."""
        return self.buffer(weights.operand, weights.dtype) + number * (size * weights.width)

    def scratch(self, *shape: int, dtype: DType = FLOAT32) -> Pointer:
        """Memory that only this worker uses. It holds anything at first."""
        start: Int = self._scratch + self.scratch_bytes
        self.scratch_bytes += ceil_div(math.prod(shape) * dtype.itemsize, LINE) * LINE
        return Pointer.at(start, dtype)

    def zeros(self, count: int) -> Pointer:
        """So many zeros, which stand for a pixel of padding."""
        self.zero_bytes = max(self.zero_bytes, 4 * count)
        return Pointer.at(self.address_of(f"{self.name}.zeros"))


class Plan:
    """Collects a kernel's task, and writes the function `name`, which shares it out."""

    def __init__(self, kernel: Kernel, operands: int, name: str) -> None:
        self._name, self._task, self._count = name, Task(kernel, operands, f"{name}.task"), 0
        self._cores = min(kernel.processor.cores, MAX_WORKERS)

    def wanted_tasks(self, work: float) -> int:
        """Into how many tasks so many vector operations are best split."""
        count = int(min(work / _MIN_TASK, _TASKS_PER_CORE * self._cores)) if self._cores > 1 else 1
        return max(count if count < self._cores else count - count % self._cores, 1)

    @contextmanager
    def tasks(self, count: int) -> Iterator[Task]:
        self._count = count
        yield self._task

    @property
    def _workers(self) -> int:
        return min(self._cores, self._count)

    @property
    def scratch_bytes(self) -> int:
        return self._task.scratch_bytes * self._workers

    def definitions(self) -> list[str]:
        run, task = Code(self._name, 3), self._task
        frame, buffers, share = run.parameters
        for i, y in enumerate(task.results):
            if (size := math.prod(static(y.shape)) * y.dtype.itemsize) >= _HUGE:
                # A new mapping of small pages would fault on each of them, on every call.
                start = item(buffers, task.operands + i).read()
                run.invoke(run.address_of("madvise"), start - start % mmap.PAGESIZE, size, mmap.MADV_HUGEPAGE)
        run.invoke(share, frame, buffers, run.address_of(task.name), self._count, self._workers)
        return [
            f"@{task.name}.scratch = private constant i64 {task.scratch_bytes}",
            f"@{task.name}.zeros = private constant [{task.zero_bytes} x i8] zeroinitializer, align {LINE}",
            "declare i32 @madvise(ptr, i64, i32)",
            *sorted(task.declarations),
            task.text(),
            run.text(),
        ]
