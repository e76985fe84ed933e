"""The kernel for depthwise convolutions and pools. It takes a vector of channels for a few pixels."""

import itertools
import math
import operator

from onnx2jax.core.kernels.ops import MAX_SPELLED_TAPS, Depthwise, Slide
from onnx2jax.lowering.kernels import functions
from onnx2jax.lowering.kernels.formulas import cost
from onnx2jax.lowering.kernels.ir import Index, ceil_div, digits, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.tiles import Tile, unrolled
from onnx2jax.lowering.kernels.vectors import Pointer, Vector, full


def write_depthwise(op: Depthwise, plan: Plan) -> None:
    (down, across), lanes = op.slides, op.processor.lanes
    lines = op.count * down.results
    work = (
        lines
        * across.results
        * ceil_div(op.channels, lanes)
        * (2 * down.taps * across.taps + cost(op.finish))
    )
    wanted = plan.wanted_tasks(work)
    chunk, parts = ceil_div(lines, wanted), ceil_div(wanted, lines)  # a few lines are shared by channels
    part = ceil_div(ceil_div(op.channels, lanes), parts) * lanes
    counts = ceil_div(lines, chunk), ceil_div(op.channels, part)
    limit = 14 if lanes == 16 and across.taps > 3 else 8
    width = ceil_div(across.results, ceil_div(across.results, limit))
    # The last block overlaps the one before it. Those that read no padding share their code.
    starts = [min(x, across.results - width) for x in range(0, across.results, width)]
    reach = (width - 1) * across.stride + (across.taps - 1) * across.dilation
    inner = [i for i, x in enumerate(starts) if 0 <= x * across.stride - across.before < across.size - reach]

    with plan.tasks(counts[0] * counts[1]) as task:
        index, own = digits(task.index, counts)
        channels = own * part, least((own + 1) * part, op.channels)
        for line in task.range(first := index * chunk, least(first + chunk, lines)):
            for i, start in enumerate(starts):
                if not inner or not inner[0] <= i <= inner[-1]:
                    _block(task, op, line, start, width, channels)
                elif i == inner[0]:
                    for j in task.range(i, inner[-1] + 1):
                        _block(task, op, line, least(j * width, across.results - width), width, channels)


def _uses(across: Slide, start: Index, width: int, taps: int) -> dict[int, list[tuple[int, int]]]:
    """The pixels and taps that read each column. Where `start` is known, the padding is left out."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for pixel, tap in itertools.product(range(width), range(taps)):
        column = pixel * across.stride + tap * across.dilation
        if not isinstance(start, int) or 0 <= start * across.stride - across.before + column < across.size:
            uses.setdefault(column, []).append((pixel, tap))
    return dict(sorted(uses.items()))


def _block(
    task: Task, op: Depthwise, line: Index, start: Index, width: int, channels: tuple[Index, Index]
) -> None:
    """Computes a range of channels for `width` pixels of a line. A wide window takes a few taps at a time."""
    (down, across), live = op.slides, min(op.channels, task.lanes)
    image, y = digits(line, (op.count, down.results))
    corner = task.row(op.x, image) + (start * across.stride - across.before) * op.x.steps[1]
    taps = across.taps if across.taps <= MAX_SPELLED_TAPS else unrolled(across.taps, 1)[1].size
    uses, combine = (
        _uses(across, start, width, taps),
        functions.maximum if op.combine == "max" else operator.add,
    )

    def add(sums: list[Vector], source: Pointer, first_weight: Index) -> None:
        source, weights = source.pinned(), []
        if op.weights:
            own = (task.panel(op.weights, 0, 0) + first_weight).pinned()
            weights = [(own + tap * op.channels).load(live) for tap in range(taps)]
        for column, users in uses.items():
            x = (source + column * op.x.steps[1]).load(live)
            for pixel, tap in users:
                sums[pixel] = x.fma(weights[tap], sums[pixel]) if weights else combine(sums[pixel], x)

    for vector in task.range(*channels, task.lanes):
        channel, tile = least(vector, op.channels - live), Tile(task, width, task.lanes)
        sums = tile.sums
        sums[:] = [full(task, -math.inf if op.combine == "max" else 0)] * width
        for k in range(down.taps) if down.taps <= 3 else task.range(0, down.taps, 1, sums):
            row = y * down.stride + (k * down.dilation - down.before)
            with task.when(task.inside(row, down.size), sums):
                for tap in task.range(0, across.taps, taps, sums):
                    place = row * op.x.steps[0] + tap * (across.dilation * op.x.steps[1]) + channel
                    add(sums, corner + place, (k * across.taps + tap) * op.channels + channel)
        tile.finish(op.finish, (line * across.results + start).__add__, channel, live, op.channels)  # type: ignore[arg-type]
