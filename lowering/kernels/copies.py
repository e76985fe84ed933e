"""The kernel that copies. It moves bits, so every NaN and every tiny number arrives as it was."""

import math

import numpy as np

from onnx2jax.core.kernels.ops import Copy, Piece
from onnx2jax.core.kernels.views import View
from onnx2jax.lowering.kernels.formulas import vectors
from onnx2jax.lowering.kernels.ir import Index, ceil_div, digits, least
from onnx2jax.lowering.kernels.plans import Plan, Task
from onnx2jax.lowering.kernels.vectors import Pointer, transposed

_BLOCK = 256  # columns, whose source stays in cache while all the rows are copied


def write_copy(op: Copy, plan: Plan) -> None:
    """Each task takes its share of every piece."""
    work = sum(
        x.rows * (ceil_div(x.columns, op.processor.lanes if x.is_straight else 2) + 2) for x in op.pieces
    )
    count = plan.wanted_tasks(op.count * work)
    with plan.tasks(count) as task:
        for piece in op.pieces:
            (_copy_squares if piece.is_turned else _copy_rows)(task, piece, op.count * piece.rows, count)


def _share(task: Task, total: int, tasks: int) -> tuple[Index, Index]:
    first = task.index * (chunk := ceil_div(total, tasks))
    return first, least(first + chunk, total)


def _bits(task: Task, view: View, row: Index) -> Pointer:
    return task.row(view, row).viewed(np.dtype(f"i{view.dtype.itemsize}"))


def _copy_rows(task: Task, piece: Piece, rows: int, tasks: int) -> None:
    (source_step,), (target_step,) = piece.source.steps, piece.target.steps
    for row in task.range(*_share(task, rows, tasks)):
        source, target = _bits(task, piece.source, row), _bits(task, piece.target, row)
        if piece.is_straight:
            for column, live in vectors(task, piece.columns):
                (target + column).store((source + column).load(live) if source_step else source.splat(), live)
        else:
            for column in task.range(0, piece.columns):
                (target + column * target_step).write((source + column * source_step).read())


def _copy_squares(task: Task, piece: Piece, rows: int, tasks: int) -> None:
    """The last square of each direction ends at the edge, and so may overlap the one before it."""
    (length, _), (step,), lanes = piece.source.rows[-1], piece.source.steps, task.lanes
    counts = rows // length, ceil_div(piece.columns, _BLOCK), ceil_div(length, lanes)
    for index in task.range(*_share(task, math.prod(counts), tasks)):
        matrix, block, band = digits(index, counts)
        first = matrix * length + least(band * lanes, length - lanes)
        source, targets = (
            _bits(task, piece.source, first),
            [_bits(task, piece.target, first + i) for i in range(lanes)],
        )
        for start in task.range(block * _BLOCK, least((block + 1) * _BLOCK, piece.columns), lanes):
            left = least(start, piece.columns - lanes)
            lines = (source + left * step).apart(step, lanes)
            for target, x in zip(targets, transposed([line.load() for line in lines]), strict=True):
                (target + left).store(x)
