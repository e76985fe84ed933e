"""Interval analysis: bounds on every integer and boolean of a graph, inside its loops and branches too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.core.intervals import (
    ZERO,
    Interval,
    hull,
    is_discrete,
    range_given,
    result_range,
    size_range,
    whole_range,
)

NARROW: dict[DType, DType] = {dtypes.INT64: dtypes.INT32, dtypes.UINT64: dtypes.UINT32}

_ROUNDS = 3  # passes over a loop's body; each can bound a state that is computed from one bounded before
_DEPTH = 8  # how many ops may lie between a state and its next value, for its growth to be seen


@dataclass
class Ranges:
    """The bounds on the integers and booleans in one use of a graph.

    `bodies` has the Ranges of each node's bodies, in the order of `node.op.bodies`.
    """

    graph: Graph
    narrow_weights: bool
    values: dict[Value, Interval]
    bodies: dict[Node, list[Ranges]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._inputs = set(self.graph.inputs)

    def __getitem__(self, x: Value) -> Interval:
        return self.values[x]

    def is_computed(self, x: Value) -> bool:
        """True unless `x` is an input of the graph, whose op says nothing about this use of the graph."""
        return x not in self._inputs

    def of_all(self, xs: Sequence[Value]) -> list[Interval | None]:
        return [self.values.get(x) for x in xs]


def find_ranges(graph: Graph, *, narrow_weights: bool = False) -> Ranges:
    """Finds bounds on the graph's integers and booleans that hold for any inputs.

    With `narrow_weights`, 64-bit weights are taken to fit in 32 bits.
    """

    def declared(x: Value) -> Interval | None:
        if isinstance(x.op, core.Parameter) and is_discrete(x.dtype):
            return result_range(x, lambda y: whole_range(y.dtype), lambda _: False)
        return None

    return _analyse(graph, list(map(declared, graph.inputs)), narrow_weights, _ROUNDS)


def _analyse(graph: Graph, given: Sequence[Interval | None], narrow_weights: bool, rounds: int) -> Ranges:
    """Finds the bounds in a graph from those `given` for its inputs, where None allows any value.

    The bounds on each loop's state are refined up to `rounds` times.
    """
    pairs = zip(graph.inputs, given, strict=True)
    inputs = {x: known or whole_range(x.dtype) for x, known in pairs if is_discrete(x.dtype)}
    ranges = Ranges(graph, narrow_weights, inputs)
    for node in graph.nodes:
        if isinstance(node.op, core.Cond | core.While | core.Scan | core.Grad | core.Composite):
            results = zip(node.outputs, _through_bodies(node, ranges, rounds), strict=True)
            ranges.values.update((y, known) for y, known in results if known is not None)
        elif isinstance(node.op, core.Weight) and narrow_weights and node.op.type.dtype in NARROW:
            ranges.values[node.outputs[0]] = whole_range(NARROW[node.op.type.dtype])
        else:
            for y in node.outputs:
                if is_discrete(y.dtype):
                    ranges.values[y] = result_range(y, ranges.__getitem__, ranges.is_computed)
    return ranges


def _through_bodies(node: Node, outer: Ranges, rounds: int) -> list[Interval | None]:
    """Records the bounds inside the node's bodies, and returns those of its results."""
    op, operands = node.op, outer.of_all(node.inputs)
    if isinstance(op, core.While | core.Scan):
        operands = _bound_state(op, operands, outer.narrow_weights, rounds)
    bodies = outer.bodies[node] = [
        _analyse(body, operands[len(operands) - len(body.inputs) :], outer.narrow_weights, rounds)
        for body in op.bodies.values()
    ]
    if isinstance(op, core.Grad):
        return [whole_range(y.dtype) if is_discrete(y.dtype) else None for y in node.outputs]
    results = [body.of_all(body.graph.outputs) for body in bodies]
    if isinstance(op, core.While | core.Scan):  # with no trips, the state is the initial one
        count = _state_count(op)
        results.append([*outer.of_all(node.inputs[:count]), *results[0][count:]])
    return [hull(filter(None, each)) if each[0] else None for each in zip(*results, strict=True)]


def _state_count(op: core.While | core.Scan) -> int:
    return op.carries if isinstance(op, core.Scan) else len(op.body.outputs)


def _bound_state(
    op: core.While | core.Scan, operands: Sequence[Interval | None], narrow_weights: bool, rounds: int
) -> list[Interval | None]:
    """Bounds on the body's inputs at the start of any trip.

    The state begins unbounded, and each round uses only bounds that are already proved. The rounds do not
    refine inner loops, so that nesting does not multiply the work.
    """
    count = _state_count(op)
    given = [*[None] * count, *operands[count:]]
    counted = [(i, first) for i, first in enumerate(operands[:count]) if first is not None]
    for _ in range(rounds if counted else 0):
        body, before = _analyse(op.body, given, narrow_weights, 0), list(given)
        for i, first in counted:
            given[i] = _state_range(op, body, i, first)
        if given == before:
            break
    return given


def _state_range(op: core.While | core.Scan, body: Ranges, index: int, first: Interval) -> Interval:
    old, new = op.body.inputs[index], op.body.outputs[index]
    if isinstance(op, core.While):  # another trip begins only if the condition holds
        known = first | range_given(new, op.body.outputs[0], True, body.__getitem__, body.is_computed)
    else:
        known = first | body[new]
    known = known.clipped(body[old])
    step, fresh = _growth(new, old, body, _DEPTH)
    if step is None:
        return known
    start, step = first | (fresh or first), step | ZERO
    if isinstance(op, core.Scan):
        reach = start + step * Interval(0, max(size_range(op.length).high - 1, 0))
    else:
        reach = Interval(known.low if step.low else start.low, known.high if step.high else start.high)
    return known.clipped(reach) if (reach | start) + step <= whole_range(old.dtype) else known


def _growth(new: Value, old: Value, ranges: Ranges, depth: int) -> tuple[Interval | None, Interval | None]:
    """Bounds how a loop's state changes in one trip, from `old` to `new`. Returns two intervals.

    Each element of `new` is an element of `old` plus a number in the first, or else lies in the second. The
    sum is taken without overflow, which the caller must rule out. None is the empty interval.
    """
    if new is old:
        return ZERO, None
    options: list[tuple[Interval | None, Interval | None]] = []
    match new if depth and ranges.is_computed(new) else None:
        case Value(core.Reshape() | core.Check() | core.Barrier() | core.Gather() | core.Slice(), (x, *_)):
            return _growth(x, old, ranges, depth - 1)
        case Value(core.Sort(), operands):
            return _growth(operands[new.node.outputs.index(new)], old, ranges, depth - 1)
        case Value(core.Binary("add" | "sub" as name), (a, b)):
            for x, change in ((a, ranges[b]), (b, ranges[a])) if name == "add" else ((a, -ranges[b]),):
                step, fresh = _growth(x, old, ranges, depth - 1)
                if step is not None:
                    return step + change, fresh and fresh + change
        case Value(core.Select(), (_, *sides)) | Value(core.Binary("min" | "max"), sides):
            options = [_growth(x, old, ranges, depth - 1) for x in sides]
        case Value(core.DynamicUpdate() | core.Scatter(mode="set"), (x, update, *_)):
            options = [_growth(x, old, ranges, depth - 1), (None, ranges[update])]
        case Value(core.Cond(), (_, *outer)) if any(x is old for x in outer):
            at, result = outer.index(old), new.node.outputs.index(new)
            options = [
                _growth(side.graph.outputs[result], side.graph.inputs[at], side, depth - 1)
                for side in ranges.bodies[new.node]
            ]
    steps, others = ([part for option in options if (part := option[i])] for i in (0, 1))
    return (hull(steps), hull(others) if others else None) if steps else (None, ranges[new])
