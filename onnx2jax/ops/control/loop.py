"""Loop: a scan, a masked scan or a while loop where the body compiles, and step by step where not."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from onnx2jax import core
from onnx2jax.core import (
    InvalidModelError,
    Item,
    Size,
    TensorType,
    Undecided,
    UnsupportedError,
    Value,
    dtypes,
)
from onnx2jax.core.graph import next_serial
from onnx2jax.ops.control.subgraph import SPECULATION_ERRORS, all_hold, either_type, iteration, tensors, truth
from onnx2jax.ops.control.trip_count import counters, trip_count
from onnx2jax.ops.registry import Static, Subgraph, operator

# A masked scan takes every trip, and reverse mode stores them all. A greater bound means "no bound".
MAX_MASKED_TRIPS = 2**14
MAX_UNROLLED_TRIPS = 2**16
_NO_BOUND = 2**31 - 1
_COUNTER = TensorType(dtypes.INT64, ())


@dataclass(frozen=True)
class _Loop:
    body: Subgraph
    limit: Value | None
    begin: Value  # whether to take the first trip
    state: Sequence[Item]
    wanted: Sequence[int]  # the positions, among the node's outputs, of the scan outputs that are used

    def step(self, index: Value, state: Sequence[Item]) -> tuple[Value, list[Item], list[Value]]:
        """Expands one trip. Returns whether to go on, the next state, and its slices of the scan outputs."""
        go = core.constant(True)
        # Some exporters declare these two as vectors of one element, and ONNX Runtime obliges.
        ranks = zip((index, go), self.body.input_ranks, strict=False)
        with iteration(index):
            results = self.body(*(core.reshape(x, [1] * (rank == 1)) for x, rank in ranks), *state)
        if len(results) <= max([len(state), *(i + 1 for i in self.wanted)]):
            raise InvalidModelError("its body must return a condition, the state, and each scan output")
        go = truth(tensors(results[:1])[0])
        return go, results[1 : len(state) + 1], tensors([results[i + 1] for i in self.wanted])

    @property
    def bound(self) -> Size | None:
        """The limit, if it is known without running anything."""
        if self.limit is None or self.limit.data is None:
            return None
        (bound,) = core.read_dims(self.limit)
        return core.max_size(bound, 0)


@operator("Loop")
def loop(
    limit: Static | None,
    condition: Static | None,
    *state: Item,
    body: Subgraph,
    output_count: int,
    used_outputs: Collection[int],
) -> Sequence[Item | None]:
    """The body's condition ends the loop even if the node has no `condition`, as in ONNX Runtime.

    The specification ignores it there, but that is how onnxscript writes a `break`.
    """
    limit = None if limit is None else core.convert(core.reshape(limit, ()), dtypes.INT64)
    if limit is not None and not core.holds_dims(limit) and _is_true(limit >= _NO_BOUND):
        limit = None
    begin = core.constant(True) if condition is None else truth(condition)
    if _is_true(~begin):
        limit, begin = core.constant(0, dtypes.INT64), core.constant(True)
    this = _Loop(body, limit, begin, state, [i for i in used_outputs if i >= len(state)])
    try:
        results = _compiled(this)
    except SPECULATION_ERRORS as error:
        if core.guide.get() is not None and not isinstance(this.bound, int):
            raise Undecided(f"it must be unrolled, since {error}") from None
        can_unroll = core.current_scope().resolver.can_read or core.guide.get() is not None
        results = _unrolled(this) if can_unroll else _placeholders(this)
    placed = dict(zip([*range(len(state)), *this.wanted], results, strict=True))
    return [placed.get(i) for i in range(output_count)]


def _is_true(condition: Value) -> bool:
    return condition.data is not None and bool(condition.data)


def _compiled(loop: _Loop) -> list[Item]:
    """The loop as one compiled body. A sequence that is only appended to becomes a scan output."""
    bound = loop.bound
    index = core.apply(
        core.Parameter(_COUNTER, limits=(0, np.inf if bound is None else core.bounds(bound)[1] - 1))
    )
    going = core.parameter(TensorType(dtypes.BOOL, ()))
    initial = tensors([x for x in loop.state if not isinstance(x, core.TensorList)])
    carried = [core.parameter(x.type) for x in initial]
    rest = iter(carried)
    state = [  # with copies, so that sequences that begin as one are told apart
        core.Tail((), x.dtype, of=replace(x)) if isinstance(x, core.TensorList) else next(rest)
        for x in loop.state
    ]
    start, claims = next_serial(), list[Value]()
    with core.noting(claims):
        go, after, slices = loop.step(index, state)
    updated, appended = _separate(state, after)
    if any(old.type != new.type for old, new in zip(carried, updated, strict=True)):
        raise Undecided("the state changes shape")
    traced = _Traced(index, going, initial, carried, start, go, updated, slices + appended)
    if claims and not core.assume(_all_trips_hold(loop, traced, all_hold(claims))):
        raise Undecided("a size differs from one trip to the next")
    final, stacked = _iterate(*_counted(loop, traced))
    lists, values = iter(stacked[len(slices) :]), iter(final)
    results = [
        _extended(x, next(lists)) if isinstance(x, core.TensorList) else next(values) for x in loop.state
    ]
    return [*results, *stacked[: len(slices)]]


def _separate(before: Sequence[Item], after: Sequence[Item]) -> tuple[list[Value], list[Value]]:
    """The new tensors of the state, and the one tensor appended to each of its sequences."""
    updated, appended = [], []
    for old, new in zip(before, after, strict=True):
        if (
            isinstance(new, core.Tail)
            and isinstance(old, core.Tail)
            and new.of is old.of
            and len(new.items) == 1
        ):
            appended.append(new.items[0])
        elif isinstance(new, Value) and isinstance(old, Value):
            updated.append(new)
        else:
            raise Undecided("the state holds a sequence that is not just appended to")
    return updated, appended


def _extended(sequence: core.TensorList, stacked: Value) -> core.TensorList:
    items = (*sequence.items, *core.unstack(stacked))
    return core.TensorList(items, stacked.dtype, None if sequence.items else stacked)


@dataclass(frozen=True)
class _Traced:
    """One iteration, from parameters to results. Its values have serials after `start`."""

    index: Value
    going: Value
    initial: list[Value]
    carried: list[Value]
    start: int
    go: Value
    updated: list[Value]
    slices: list[Value]

    def closed(self, outputs: Sequence[Value]) -> tuple[core.Graph, tuple[Value, ...]]:
        """A body whose state is (going, index, *carried), and the outer values it uses."""
        graph = core.close_body([self.going, self.index, *self.carried], outputs)
        return graph, graph.inputs[2 + len(self.carried) :]

    def only(self, *needed: Value) -> "_Traced":
        """The iteration with just the state that the condition and `needed` depend on."""
        kept: list[int] = []
        while True:
            nodes = set(core.ancestors([self.go, *needed, *(self.updated[i] for i in kept)]))
            reached = [i for i, x in enumerate(self.carried) if x.node in nodes]
            if reached == kept:
                initial, carried, updated = (
                    [xs[i] for i in kept] for xs in (self.initial, self.carried, self.updated)
                )
                return replace(self, initial=initial, carried=carried, updated=updated, slices=[])
            kept = reached


def _counted(loop: _Loop, body: _Traced) -> tuple[_Loop, _Traced]:
    """The loop and its body, with a limit in place of a condition that only counts."""
    if not _is_true(loop.begin) or (loop.limit is not None and loop.bound is None):
        return loop, body
    steps = counters(body.initial, body.carried, body.updated) | {core.element(body.index): (0, 1)}
    trips = trip_count(body.go, steps)
    if trips is not None and loop.bound is not None:
        trips = core.min_size(trips, loop.bound)
    if trips is None or core.at_most(_NO_BOUND, trips):
        return loop, body
    return replace(loop, limit=core.constant(trips, dtypes.INT64)), replace(body, go=core.constant(True))


def _while(loop: _Loop, body: _Traced, *, counts: bool = False) -> tuple[Value, ...]:
    """Builds a while loop, and returns the number of trips if it `counts` them, then the final state.

    A counter that nothing reads stays at 0, since one without a limit would need 64 bits.
    """
    begin, go, trips = loop.begin, body.go, body.index + 1
    if loop.limit is not None:
        begin, go = begin & (loop.limit > 0), go & (trips < loop.limit)
    elif not counts and body.index.node not in core.ancestors([go, *body.updated]):
        trips = body.index
    graph, outer = body.closed([go, trips, *body.updated])
    state = [begin, core.constant(0, dtypes.INT64), *body.initial]
    return core.apply_many(core.While(graph), *state, *outer)[1:]


def _all_trips_hold(loop: _Loop, body: _Traced, claim: Value) -> Value:
    """Whether `claim` holds on every trip. It rehearses the loop up to the first trip on which it fails."""
    body = body.only(claim)
    checking = replace(
        body,
        go=body.go & claim,
        initial=[*body.initial, core.constant(True)],
        carried=[*body.carried, core.parameter(claim.type)],
        updated=[*body.updated, claim],
    )
    return _while(loop, checking)[-1]


def _iterate(loop: _Loop, body: _Traced) -> tuple[Sequence[Value], Sequence[Value]]:
    """Builds the loop as a scan, a masked scan or a while loop. Returns the final state and scan outputs."""
    state = [loop.begin, core.constant(0, dtypes.INT64), *body.initial]
    step = [body.go, body.index + 1, *body.updated, *body.slices]
    count, bound = len(state), loop.bound

    def scan(length: Size, outputs: Sequence[Value]) -> tuple[Value, ...]:
        graph, outer = body.closed(outputs)
        return core.apply_many(core.Scan(graph, length, count, 0), *state, *outer)

    exits_early = not (_is_true(loop.begin) and (_is_true(body.go) or bound in (0, 1)))
    can_mask = bound is not None and core.at_most(bound, MAX_MASKED_TRIPS) is not False
    deciding = body.only()
    is_counted = not any(dtypes.is_float(x.dtype) for x in deciding.carried)
    if not exits_early and loop.limit is not None and (bound is not None or body.slices):
        results = scan(core.read_size(core.maximum(loop.limit, 0)), step)
    elif body.slices and (is_counted or not can_mask):  # count the trips, then take them and keep the slices
        trips = core.read_size(_while(loop, deciding, counts=True)[0])
        core.require(0 if bound is None else bound - trips)
        results = scan(trips, step)
    elif bound is not None and can_mask:
        idle = [body.going, body.index, *body.carried, *(core.full(y.shape, 0, y.dtype) for y in body.slices)]
        results = scan(bound, core.join_branches(body.going, step, idle, body.start))
        trips = core.read_size(results[1]) if body.slices else 0
        return results[2:count], [core.narrow(y, 0, 0, trips) for y in results[count:]]
    else:
        return _while(loop, body)[1:], []
    return results[2:count], results[count:]


def _unrolled(loop: _Loop) -> list[Item]:
    """Expands the body once for each trip.

    That makes one long program if nothing is read. Otherwise each trip is a stage, and equal trips
    share one.
    """
    scope = core.current_scope()
    resolver = scope.resolver
    limit = None if loop.limit is None else int(core.read(loop.limit))
    go, state, rows, before = loop.begin, list(loop.state), list[list[Value]](), resolver.steps
    for trip in count():
        if limit is not None and trip >= limit:
            break
        staged = scope.branch_start is None and (go.data is None or resolver.steps > before)
        if staged:
            resolver.keep(
                [go, *(x for item in state for x in core.tensors_in(item)), *(rows[-1] if rows else ())]
            )
        if not core.read(go):
            break
        if trip == MAX_UNROLLED_TRIPS:
            raise UnsupportedError(f"its body cannot be compiled as a loop, and runs over {trip:,} times")
        index, before = np.array(trip, np.int64), resolver.steps
        go, state, slices = loop.step(resolver.feed(index) if staged else core.constant(index), state)
        rows.append(slices)
    return [*state, *([core.stack(column) for column in zip(*rows, strict=True)] if rows else _no_rows(loop))]


def _no_rows(loop: _Loop) -> list[Value]:
    """The scan outputs of no trips, with the shape that a first trip would give if that can be told."""
    try:
        with core.noting([]):
            types = [y.type for y in loop.step(core.parameter(_COUNTER), loop.state)[2]]
    except SPECULATION_ERRORS:
        declared = [loop.body.output_dtypes[i + 1] for i in loop.wanted]
        types = [TensorType(dtypes.FLOAT32 if dtype is None else dtype, ()) for dtype in declared]
    return [core.full((0, *type_.shape), 0, type_.dtype) for type_ in types]


def _placeholders(loop: _Loop) -> list[Item]:
    """Stand-ins for the loop's results at load, with a new symbol for each size that the body changes."""
    try:
        types = [x.type for x in tensors(loop.state)]
        settled = [list(type_.shape) for type_ in types]
        while True:
            _, after, slices = loop.step(core.parameter(_COUNTER), list(map(core.parameter, types)))
            merged = [either_type(old, new.type) for old, new in zip(types, tensors(after), strict=True)]
            kept = [
                [n for n in type_.shape if n in shape] for type_, shape in zip(merged, settled, strict=True)
            ]
            if kept == settled:
                break
            types, settled = merged, kept
    except SPECULATION_ERRORS as error:
        raise Undecided(str(error)) from None
    stacked = [TensorType(y.dtype, (core.unknown_size(), *y.shape)) for y in slices]
    return list(map(core.parameter, merged + stacked))
