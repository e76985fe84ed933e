"""The kernel for attention. A task takes some queries of one head, a block at a time.

It first copies the head's keys and values into panels. The scores of a block then stay in cache, from the
product that makes them, through their softmax, to the product with the values.
"""

from onnx2jax.core.kernels.ops import Attend
from onnx2jax.core.kernels.views import Run
from onnx2jax.lowering.kernels.formulas import cost, vectors
from onnx2jax.lowering.kernels.ir import Index, ceil_div, digits, least, most
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.rows import RowWriter
from onnx2jax.lowering.kernels.tiles import Tile, unrolled
from onnx2jax.lowering.kernels.vectors import Pointer, transposed

_MIN_QUERIES = 96  # of a task that is not a whole head, to repay its copy of the keys
_BLOCK = 24  # queries; the heights of all tiles divide it


def _copy_keys(task: Task, op: Attend, head: Index, length: Index, width: int) -> Pointer:
    """Copies the keys as [panel, depth, key]. The last key fills the last panel."""
    lanes, key_step = task.lanes, op.k.steps[0]
    depth = ceil_div(op.depth, lanes) * lanes
    source, panels = task.row(op.k, head), task.scratch(ceil_div(op.keys, width), depth, width)
    for key in task.range(0, (length + width - 1) // width * width, lanes):
        target = panels + (key // width * (depth * width) + key % width)
        rows = [source + least(key + i, op.keys - 1) * key_step for i in range(lanes)]
        for k, live in vectors(task, op.depth):
            for i, x in enumerate(transposed([(row + k).load(live) for row in rows])):
                (target + k * width + i * width).store(x)
    return panels


def _copy_values(task: Task, op: Attend, head: Index, length: Index, width: int) -> Pointer:
    """Copies the values as [panel, key, column]."""
    source, panels = task.row(op.v, head), task.scratch(ceil_div(op.columns, width), op.keys, width)
    for key in task.range(0, length):
        for column, live in vectors(task, op.columns):
            x = (source + (key * op.v.steps[0] + column)).load(live)
            (panels + ((column // width * op.keys + key) * width + column % width)).store(x)
    return panels


def _shape(op: Attend, columns: int) -> tuple[int, int]:
    """The height and the width of a tile for so many columns."""
    lanes = op.processor.lanes
    heights = {4: 6, 3: 8, 2: 12, 1: 12} if lanes == 16 else {2: 6, 3: 4, 1: 12}
    across = min(heights, key=lambda n: ceil_div(columns, n * lanes) * (n + 0.1))
    return min(heights[across], op.queries), across * lanes


def write_attention(op: Attend, plan: Plan) -> None:
    work = (
        op.count
        * op.queries
        * ceil_div(op.keys, op.processor.lanes)
        * (op.depth + op.columns + cost(op.weigh))
    )
    chunks = min(ceil_div(plan.wanted_tasks(4 * work), op.count), ceil_div(op.queries, _MIN_QUERIES))
    block = min(_BLOCK, op.queries)
    chunk = ceil_div(ceil_div(op.queries, chunks), block) * block
    counts = op.count, ceil_div(op.queries, chunk)
    (height, width), (value_height, value_width) = _shape(op, op.keys), _shape(op, op.columns)
    depth = ceil_div(op.depth, op.processor.lanes) * op.processor.lanes
    stride = ceil_div(op.keys, width) * width + 16  # between rows of scores, which must not share cache sets

    with plan.tasks(counts[0] * counts[1]) as task:
        head, part = digits(task.index, counts)
        length = least(most(task.row(op.length, head).read(), 1), op.keys) if op.length else op.keys
        keys, scores = _copy_keys(task, op, head, length, width), task.scratch(block, stride)
        if op.queries <= value_height and op.columns % value_width == 0:  # a copy would be read only once
            values, value_steps = task.row(op.v, head), (1, op.v.steps[0])
        else:
            values, value_steps = _copy_values(task, op, head, length, value_width), (op.keys, value_width)

        for start in task.range(part * chunk, least((part + 1) * chunk, op.queries), block):
            real, first = least(block, op.queries - start), head * op.queries + start
            queries = _copy_queries(task, op, first, real, block)
            for key in task.range(0, length, width):
                for row in task.range(0, real, height):
                    top, sums = least(row, block - height), Tile(task, height, width)
                    sums.add_products(
                        (queries + top * depth).apart(depth, height),
                        keys + key * depth,
                        unrolled(op.depth, 1),
                    )
                    sums.store(scores + (top * stride + key), stride)
            for row in task.range(0, real):
                own = scores + row * stride
                RowWriter(task, op.weigh, first + row, op.keys, length if op.length else None).write(
                    own, True, own
                )
            for column in task.range(0, op.columns, value_width):
                for row in task.range(0, real, value_height):
                    top, sums = least(row, block - value_height), Tile(task, value_height, value_width)
                    rows, source = (
                        (scores + top * stride).apart(stride, value_height),
                        values + column * value_steps[0],
                    )
                    sums.add_products(
                        rows, source, (Run(op.keys, 1), Run(1, 1)), (0, length), stride=value_steps[1]
                    )
                    _store(task, op, sums, first + top, real - top, column)


def _copy_queries(task: Task, op: Attend, first: Index, count: Index, block: int) -> Pointer:
    """Copies `count` queries to a block, which the last of them fills."""
    target = task.scratch(block, depth := ceil_div(op.depth, task.lanes) * task.lanes)
    for row in task.range(0, block):
        source = task.row(op.q, first + least(row, count - 1))
        for k, live in vectors(task, op.depth):
            (target + (row * depth + k)).store((source + k).load(live))
    return target


def _store(task: Task, op: Attend, sums: Tile, first: Index, count: Index, column: Index) -> None:
    """Writes a tile's first `count` rows to the result."""
    sums.store(spilled := task.scratch(sums.height, sums.width), sums.width)
    for r in task.range(0, least(count, sums.height)):
        target, source = task.row(op.out, first + r) + column, spilled + r * sums.width
        for live in {min(sums.width, op.columns), op.columns % sums.width or sums.width}:
            with task.when(task.equal(least(op.columns - column, sums.width), live)):
                for i in range(0, live, task.lanes):
                    (target + i).store((source + i).load(), min(task.lanes, live - i))
