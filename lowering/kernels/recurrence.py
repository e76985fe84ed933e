"""The kernel for a recurrent layer. A task takes a few rows through all the steps, so none has to wait."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core.kernels.ops import LOCAL, Recurrence, Stage
from onnx2jax.core.kernels.views import View
from onnx2jax.lowering.kernels.formulas import Row, vectors
from onnx2jax.lowering.kernels.ir import Index, ceil_div, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.tiles import Tile, first_column, tile_rows, unrolled
from onnx2jax.lowering.kernels.vectors import Pointer

_MAX_ROWS = 24  # of a task, whose local rows must stay in cache


def write_recurrence(op: Recurrence, plan: Plan) -> None:
    cores = op.processor.cores
    size = ceil_div(op.count, ceil_div(ceil_div(op.count, _MAX_ROWS), cores) * cores)
    with plan.tasks(ceil_div(op.count, size)) as task:
        first = least(task.index * size, op.count - size)  # the last task may repeat some rows
        widths = [int(core.product(x.shape)) for x in op.local]
        local = [task.scratch(size, n, dtype=x.dtype) for x, n in zip(op.local, widths, strict=True)]

        def run(stages: Sequence[Stage], time: Index) -> None:
            def locate(view: View, row: Index) -> Pointer:
                if view.operand >= LOCAL:
                    return local[view.operand - LOCAL] + (row * widths[view.operand - LOCAL] + view.start)
                return Task.row(task, view, first + row) + time * dict(op.timed).get(view.operand, 0)

            task.row = locate  # type: ignore[method-assign]
            for stage in stages:
                (_multiply if stage.weights else _compute)(task, stage, size)

        run(op.start, 0)
        for step in task.range(0, op.length):
            run(op.step, op.length - 1 - step if op.reverse else step)
        run(op.end, 0)


def _compute(task: Task, stage: Stage, rows: int) -> None:
    for r in task.range(0, rows):
        row, target = Row(task, stage.formula, r), task.row(stage.target, r)
        for column, live in vectors(task, stage.columns):
            (target + column).store(row.value(len(stage.formula) - 1, column, live, {}), live)


def _multiply(task: Task, stage: Stage, rows: int) -> None:
    x, weights = stage.x, stage.weights
    assert x and weights
    height, live = tile_rows(task.processor, weights.width, rows), min(weights.width, weights.columns)
    for panel in task.range(0, weights.count):
        column = first_column(weights, panel)
        for start in task.range(0, rows, height):
            top, sums = least(start, rows - height), Tile(task, height, weights.width)
            pointers = [task.row(x, top + r) for r in range(height)]
            sums.add_products(pointers, task.panel(weights, panel, stage.depth), unrolled(stage.depth, 1))
            sums.store(spilled := task.scratch(height, weights.width), weights.width)
            for r in task.range(0, height):
                row, target = Row(task, stage.formula, top + r), task.row(stage.target, top + r) + column
                for i in range(0, live, task.lanes):
                    lanes = min(task.lanes, live - i)
                    (target + i).store(
                        row.finish((spilled + (r * weights.width + i)).load(), column + i, lanes), lanes
                    )
