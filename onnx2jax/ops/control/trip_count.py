"""Finds how often a loop runs whose condition only compares counters, as TensorFlow's loops do.

Such a loop becomes a plain scan. A GPU runs that without asking the host after each trip whether to go on.
"""

from collections.abc import Mapping, Sequence
from functools import reduce

from onnx2jax import core
from onnx2jax.core import Binary, Compare, Dim, Size, Unary, Value, dtypes


def counters(
    initial: Sequence[Value], carried: Sequence[Value], updated: Sequence[Value]
) -> dict[Size, tuple[Size, int]]:
    """The states that begin at a known size and grow by a fixed step: each one's symbol, start and step."""
    found = {}
    for first, before, after in zip(initial, carried, updated, strict=True):
        if _is_count(first) and core.is_size(start := core.element(first)):
            step = core.difference(after, before)
            if isinstance(step, int):
                found[core.element(before)] = start, step
    return found


def trip_count(go: Value, counted: Mapping[Size, tuple[Size, int]]) -> Size | None:
    """How many trips a loop takes, once it has begun. `go` is what a trip computes from the counters."""
    margins, counts = _margins(go), []
    for margin in margins or ():
        line = _along_trips(margin, counted)
        if line is None:
            return None
        first, slope = line
        if slope < 0:
            counts.append(core.max_size(first // -slope + 1, 0) + 1)
        elif not core.at_most(0, first):
            return None
    return reduce(core.min_size, counts) if counts else None


def _is_count(x: Value) -> bool:
    return x.dtype in (dtypes.INT32, dtypes.INT64) and x.shape in ((), (1,))


def _margins(go: Value) -> list[Size] | None:
    """Polynomials that are all at least 0 exactly if `go` is true."""
    if go.data is not None:
        return [] if go.data.all() else None
    match go:
        case Value(core.Reshape() | core.Broadcast(), (x,)):
            return _margins(x)
        case Value(Binary("and"), operands):
            a, b = map(_margins, operands)
            return None if a is None or b is None else a + b
        case Value(Unary("not"), (x,)):
            inverse = _margins(x)
            return [-inverse[0] - 1] if inverse is not None and len(inverse) == 1 else None
        case Value(Compare("lt" | "le" as name), (a, b)) if _is_count(a):
            return [core.element(b) - core.element(a) - int(name == "lt")]
    return None


def _along_trips(margin: Size, counted: Mapping[Size, tuple[Size, int]]) -> tuple[Size, int] | None:
    """A margin's value on the first trip and its change per trip, if it is a sum of counters and sizes."""
    slope = 0
    for counter, (start, step) in counted.items():
        if isinstance(margin, Dim) and isinstance(counter, Dim) and counter.symbols <= margin.symbols:
            rests = {sign: margin - sign * counter for sign in (1, -1)}
            sign = 1 if len(_symbols(rests[1])) < len(_symbols(rests[-1])) else -1
            margin, slope = rests[sign] + sign * start, slope + sign * step
    return (margin, slope) if core.is_size(margin) else None


def _symbols(size: Size) -> frozenset[str]:
    return size.symbols if isinstance(size, Dim) else frozenset()
