"""Where the elements of a tensor lie in a kernel's operand, so that slices and transposes need no copy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from onnx2jax.core.dtypes import DType

RESULT = -1  # the operand number of a kernel's first result. The next results are -2, -3 and so on.


class Run(NamedTuple):
    """An axis of `size` elements that lie `step` apart in memory."""

    size: int
    step: int


Runs: TypeAlias = tuple[Run, ...]  # nested axes, outermost first, which one flat index counts through


@dataclass(frozen=True)
class View:
    """Rows of a tensor inside a kernel's operand. `steps` has the distance along each axis inside a row."""

    operand: int
    dtype: DType
    start: int
    rows: Runs
    steps: tuple[int, ...]


def merged(runs: Iterable[Run]) -> Runs:
    """The fewest runs that visit the same elements in the same order."""
    result: list[Run] = []
    for size, step in runs:
        if result and result[-1].step == size * step:
            result[-1] = Run(result[-1].size * size, step)
        elif size != 1:
            result.append(Run(size, step))
    return tuple(result)


def split(runs: Runs, sizes: Sequence[int]) -> list[Runs] | None:
    """The runs of each axis of a shape with these sizes, or None if an axis would end inside a run."""
    rest, axes = list(merged(runs)), list[Runs]()
    for wanted in reversed(sizes):
        own: Runs = ()
        while wanted > 1:
            size, step = rest.pop()
            taken = min(size, wanted)
            if size % taken or wanted % taken:
                return None
            if taken < size:
                rest.append(Run(size // taken, step * taken))
            own, wanted = (Run(taken, step), *own), wanted // taken
        axes.insert(0, own)
    return axes
