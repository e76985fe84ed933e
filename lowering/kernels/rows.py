"""The kernels that go through rows: normalisations, softmaxes, elementwise chains, and sums of columns."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import reduce

from onnx2jax import core
from onnx2jax.core.dtypes import BOOL, FLOAT32, INT32
from onnx2jax.core.kernels.formulas import Formula, Given
from onnx2jax.core.kernels.ops import ColumnSums, Rows
from onnx2jax.lowering.kernels import functions
from onnx2jax.lowering.kernels.formulas import Row, cost, vectors
from onnx2jax.lowering.kernels.ir import Index, ceil_div, digits, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.vectors import Pointer, Vector, first_lanes, full

_REDUCTIONS: Mapping[str, tuple[float, Callable[[Vector, Vector], Vector]]] = {
    "sum": (0, operator.add),
    "max": (-math.inf, functions.maximum),
    "min": (math.inf, functions.minimum),
}


class RowWriter(Row):
    """A formula with reductions. Each takes a pass over the row, which keeps what later passes need."""

    def __init__(
        self, task: Task, formula: Formula, row: Index, columns: int, end: Index | None = None
    ) -> None:
        super().__init__(task, formula, row)
        self._columns, self._end, self._varies = columns, end, list[bool]()
        for i, step in enumerate(formula):
            inherits = not isinstance(step.op, core.Reduce) and any(self._varies[j] for j in step.operands)
            self._varies.append(inherits or i in self.stored or isinstance(step.op, Given))

    def write(self, target: Pointer, is_whole: bool, given: Pointer | None = None) -> None:
        """Stores the result's columns, or unless `is_whole` its one number. `given` may be the target."""
        for i, step in enumerate(self.formula):
            if isinstance(step.op, Given) and given:
                self.stored[i] = given
            elif isinstance(step.op, core.Reduce):
                self.known[i] = self._reduced(i, step.op)
            elif not self._varies[i]:
                self.known[i] = self.value(i, 0, 1, {})
        last = len(self.formula) - 1
        if not is_whole:
            return target.store(self.known[last], 1)
        for column, live in vectors(self.task, self._columns, end=self._end):
            (target + column).store(self.value(last, column, live, {}), live)

    def _reduced(self, i: int, op: core.Reduce) -> Vector:
        task, (source,) = self.task, self.formula[i].operands
        identity, combine = _REDUCTIONS[op.name]
        combine = Vector.at_least if isinstance(op, core.Peak) else combine
        kept = {
            j: task.scratch(self._columns + task.lanes, dtype=self._stored_type(j))
            for j in self._worth_keeping(i)
        }
        # Two totals take turns, so that a step need not wait for the one before it.
        totals = [full(task, identity)] * 2
        for column, live in vectors(task, self._columns, totals, end=self._end):
            found: dict[int, Vector] = {}
            x = self.value(source, column, live, found)
            x = x if live == task.lanes else first_lanes(task, live).choose(x, identity)
            totals[:] = totals[1], combine(totals[0], x)
            for j, place in kept.items():
                (place + column).store(found[j])
        self.stored |= kept
        return reduce(combine, totals).reduce(combine)

    def _stored_type(self, i: int) -> core.dtypes.DType:
        return {"f": FLOAT32, "b": BOOL}.get(self.formula[i].dtype.kind, INT32)

    def _worth_keeping(self, reduction: int) -> list[int]:
        """The steps that the pass of a reduction computes, and that other passes use."""
        made, pending = set[int](), list(self.formula[reduction].operands)
        while pending:
            if (j := pending.pop()) not in made and j not in self.known and j not in self.stored:
                made.add(j)
                pending += self.formula[j].operands
        others = (step for j, step in enumerate(self.formula) if j not in made and j != reduction)
        return sorted(made.intersection(j for step in others for j in step.operands))


def write_rows(op: Rows, plan: Plan) -> None:
    work = op.count * (ceil_div(op.columns, op.processor.lanes) + 2) * cost(op.formula)
    chunk, width = (
        ceil_div(op.count, plan.wanted_tasks(work)),
        int(core.product(op.results[0].shape)) // op.count,
    )
    with plan.tasks(ceil_div(op.count, chunk)) as task:
        for row in task.range(first := task.index * chunk, least(first + chunk, op.count)):
            RowWriter(task, op.formula, row, op.columns).write(
                task.result() + row * width, width == op.columns
            )


def write_column_sums(op: ColumnSums, plan: Plan) -> None:
    chunks, lanes = ceil_div(op.length, op.chunk), op.processor.lanes
    count = op.count * chunks
    each = ceil_div(
        count, plan.wanted_tasks(op.count * op.length * ceil_div(op.columns, lanes) * cost(op.formula))
    )
    with plan.tasks(ceil_div(count, each)) as task:
        for index in task.range(first := task.index * each, least(first + each, count)):
            image, chunk = digits(index, (op.count, chunks))
            for column, live in vectors(task, op.columns):
                totals = [full(task, 0)] * 2
                for i in task.range(chunk * op.chunk, least((chunk + 1) * op.chunk, op.length), 1, totals):
                    x = Row(task, op.formula, image * op.length + i).value(
                        len(op.formula) - 1, column, live, {}
                    )
                    totals[:] = totals[1], totals[0] + x
                (task.result() + (index * op.columns + column)).store(totals[0] + totals[1], live)
