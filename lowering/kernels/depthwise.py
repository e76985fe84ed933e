"""The kernel for depthwise convolutions and pools. It takes a vector of channels for a few pixels."""

import math

from onnx2jax.core.kernels.ops import Depthwise
from onnx2jax.lowering.kernels import functions
from onnx2jax.lowering.kernels.formulas import cost
from onnx2jax.lowering.kernels.ir import Index, ceil_div, digits, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.tiles import Tile
from onnx2jax.lowering.kernels.vectors import full


def write_depthwise(op: Depthwise, plan: Plan) -> None:
    (down, across), lanes = op.slides, op.processor.lanes
    lines = op.count * down.results
    work = (
        lines
        * across.results
        * ceil_div(op.channels, lanes)
        * (2 * down.taps * across.taps + cost(op.finish))
    )
    chunk = ceil_div(lines, plan.wanted_tasks(work))
    limit = 14 if lanes == 16 and across.taps > 3 else 8
    width = ceil_div(across.results, ceil_div(across.results, limit))
    # The last block overlaps the one before it. Those that read no padding share their code.
    starts = [min(x, across.results - width) for x in range(0, across.results, width)]
    reach = (width - 1) * across.stride + (across.taps - 1) * across.dilation
    inner = [i for i, x in enumerate(starts) if 0 <= x * across.stride - across.before < across.size - reach]

    with plan.tasks(ceil_div(lines, chunk)) as task:
        for line in task.range(first := task.index * chunk, least(first + chunk, lines)):
            for i, start in enumerate(starts):
                if i not in inner:
                    _block(task, op, line, start, width)
                elif i == inner[0]:
                    for j in task.range(i, inner[-1] + 1):
                        _block(task, op, line, least(j * width, across.results - width), width)


def _block(task: Task, op: Depthwise, line: Index, start: Index, width: int) -> None:
    """Computes `width` pixels of a line. Where `start` is known, the taps in the padding are left out."""
    (down, across), live = op.slides, min(op.channels, task.lanes)
    image, y = digits(line, (op.count, down.results))
    corner = task.row(op.x, image) + (start * across.stride - across.before) * op.x.steps[1]
    uses: dict[int, list[tuple[int, int]]] = {}  # the pixels and taps that read each column
    for pixel in range(width):
        for tap in range(across.taps):
            column = pixel * across.stride + tap * across.dilation
            if (
                not isinstance(start, int)
                or 0 <= start * across.stride - across.before + column < across.size
            ):
                uses.setdefault(column, []).append((pixel, tap))

    for vector in task.range(0, op.channels, task.lanes):
        channel, tile = least(vector, op.channels - live), Tile(task, width, task.lanes)
        sums = tile.sums
        sums[:] = [full(task, -math.inf if op.combine == "max" else 0)] * width
        for k in range(down.taps) if down.taps <= 3 else task.range(0, down.taps, 1, sums):
            row = y * down.stride + (k * down.dilation - down.before)
            with task.when(task.inside(row, down.size), sums):
                source, weights = (corner + (row * op.x.steps[0] + channel)).pinned(), []
                if op.weights:
                    own = (
                        task.panel(op.weights, 0, 0) + (k * (across.taps * op.channels) + channel)
                    ).pinned()
                    weights = [(own + tap * op.channels).load(live) for tap in range(across.taps)]
                for column in sorted(uses):
                    x = (source + column * op.x.steps[1]).load(live)
                    for pixel, tap in uses[column]:
                        if weights:
                            sums[pixel] = x.fma(weights[tap], sums[pixel])
                        else:
                            sums[pixel] = (
                                functions.maximum(sums[pixel], x) if op.combine == "max" else sums[pixel] + x
                            )
        tile.finish(op.finish, (line * across.results + start).__add__, channel, live, op.channels)  # type: ignore[arg-type]
