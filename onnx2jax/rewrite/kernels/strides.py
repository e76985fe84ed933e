"""Sees a value as strided elements of an earlier one, so that a kernel reads them where they lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.kernels.views import Run, Runs, merged, split


@dataclass(frozen=True)
class Strided:
    """The elements of `source` from `start` on, in the order that `runs` visit them."""

    source: Value
    start: int
    runs: Runs

    @staticmethod
    def whole(x: Value) -> "Strided":
        return Strided(x, 0, merged([Run(int(x.size), 1)]))

    def with_inner(self, sizes: Sequence[int]) -> tuple[Runs, tuple[int, ...]] | None:
        """The runs of its rows, and the step of each axis of `sizes` in a row, if each has just one."""
        axes = split(self.runs, [math.prod(run.size for run in self.runs) // math.prod(sizes), *sizes])
        if axes is None or any(len(axis) > 1 for axis in axes[1:]):
            return None
        return axes[0], tuple(axis[0].step if axis else 1 for axis in axes[1:])

    def after(self, x: Value) -> "Strided | None":
        """The elements of `x`, whose operand these are. None if they have no strides."""
        if not isinstance(op := x.op, core.Transpose | core.Slice | core.Broadcast):
            return self
        if (axes := split(self.runs, core.static(x.inputs[0].shape))) is None:
            return None
        start, shape = self.start, core.static(x.shape)
        if isinstance(op, core.Transpose):
            axes = [axes[i] for i in op.perm]
        elif isinstance(op, core.Broadcast):
            given = dict(zip(op.axes, axes, strict=True))
            axes = [given.get(i) or (Run(size, 0),) for i, size in enumerate(shape)]
        else:
            for i, (first, size, step) in enumerate(
                zip(core.static(op.starts), shape, op.steps, strict=True)
            ):
                if size != x.inputs[0].shape[i]:
                    if len(axes[i]) != 1:
                        return None
                    start, axes[i] = start + first * axes[i][0].step, (Run(size, step * axes[i][0].step),)
        return replace(self, start=start, runs=merged(chain(*axes)))


def readings(x: Value) -> Iterator[Strided]:
    """The ways to read `x`, from the one that skips the most moves to `x` itself.

    Moves of a weight are not skipped, apart from its broadcasts, since they are made only once.
    """
    moves = [x]
    while _is_skipped(moves[-1]):
        moves.append(moves[-1].inputs[0])
    for depth in reversed(range(len(moves))):
        found: Strided | None = Strided.whole(moves[depth])
        for move in reversed(moves[:depth]):
            found = found and found.after(move)
        if found:
            yield found


def shorter_rows(length: int) -> int:
    """The length of the rows that a long one is best cut into, so that the cores can share it."""
    return next((n for n in range(min(length, 4096), 255, -1) if length % n == 0 and n % 16 == 0), length)


def _is_skipped(x: Value) -> bool:
    if not all(core.is_static(y.shape) for y in x.inputs):
        return False
    if isinstance(x.op, core.Reshape | core.Broadcast):
        return True
    return x.node.varies and isinstance(x.op, core.Transpose | core.Slice)
