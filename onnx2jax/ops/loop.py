"""Loop: a scan, a masked scan or a while loop where the body compiles, and step by step where not."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from onnx2jax import core
from onnx2jax.core import (
    InvalidModelError,
    Item,
    ShapeError,
    Size,
    TensorType,
    Undecided,
    UnsupportedError,
    Value,
    dtypes,
)
from onnx2jax.core.graph import next_serial
from onnx2jax.ops.branch import SPECULATION_ERRORS, either_type, truth
from onnx2jax.ops.registry import Static, Subgraph, operator

# A masked scan takes every trip, and reverse mode stores them all. A greater bound means "no bound".
MAX_MASKED_TRIPS = 2**14
MAX_UNROLLED_TRIPS = 2**16
_NO_BOUND = 2**31 - 1
_COUNTER = TensorType(dtypes.INT64, ())


@contextmanager
def iteration(index: Value | int) -> Iterator[None]:
    """Gives the body's random operators a stream of their own."""
    scope = core.current_scope()
    with core.within(replace(scope, key=core.fold_in(core.fold_in(scope.key, scope.stream), index))):
        yield


def tensors(items: Sequence[Item]) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    if len(values) < len(items):
        raise ShapeError("a sequence, an optional or a map stands where a tensor is needed")
    return values


@dataclass(frozen=True)
class _Loop:
    body: Subgraph
    limit: Value | None
    condition: Value | None  # without one, the body's own is ignored
    state: Sequence[Item]

    def step(self, index: Value, state: Sequence[Item]) -> tuple[Value, list[Item], list[Value]]:
        """Whether to go on, the next state, and this iteration's slices of the scan outputs."""
        go = core.constant(True)
        with iteration(index):
            results = self.body(index, go, *state)
        if len(results) <= len(state):
            raise InvalidModelError(f"its body must return a condition and {len(state)} values of state")
        go = go if self.condition is None else truth(tensors(results[:1])[0])
        return go, results[1 : len(state) + 1], tensors(results[len(state) + 1 :])

    @property
    def bound(self) -> Size | None:
        """The limit, if it is known without running anything."""
        if self.limit is None or self.limit.data is None:
            return None
        (bound,) = core.read_dims(self.limit)
        return core.max_size(bound, 0)


@operator("Loop")
def loop(limit: Static | None, condition: Static | None, *state: Item, body: Subgraph) -> Sequence[Item]:
    limit = None if limit is None else core.convert(core.reshape(limit, ()), dtypes.INT64)
    if (
        limit is not None
        and limit.data is not None
        and not core.holds_dims(limit)
        and limit.data >= _NO_BOUND
    ):
        limit = None
    if condition is None and limit is None:  # would never end; ONNX Runtime heeds the body's condition
        condition = core.constant(True)
    this = _Loop(body, limit, None if condition is None else truth(condition), state)
    try:
        return _compiled(this)
    except SPECULATION_ERRORS:
        return _unrolled(this) if core.current_scope().resolver.can_read else _placeholders(this)


def _is_true(condition: Value | None) -> bool:
    return condition is None or (condition.data is not None and bool(condition.data))


def _compiled(loop: _Loop) -> list[Item]:
    """A sequence in the state that is only appended to becomes a scan output."""
    bound = loop.bound
    index = core.apply(
        core.Parameter(_COUNTER, limits=(0, np.inf if bound is None else core.bounds(bound)[1] - 1))
    )
    going = core.parameter(TensorType(dtypes.BOOL, ()))
    initial = tensors([x for x in loop.state if not isinstance(x, core.TensorList)])
    carried = [core.parameter(x.type) for x in initial]
    rest = iter(carried)
    state = [
        core.Tail((), x.dtype, of=x) if isinstance(x, core.TensorList) else next(rest) for x in loop.state
    ]
    start = next_serial()
    go, after, slices = loop.step(index, state)
    updated, appended = _separate(loop.state, after)
    if any(old.type != new.type for old, new in zip(carried, updated, strict=True)):
        raise Undecided("the state changes shape")
    traced = _Traced(index, going, carried, start, go, updated, slices + appended)
    final, stacked = _iterate(loop, traced, initial)
    lists, values = iter(stacked[len(slices) :]), iter(final)
    results = [
        _extended(x, next(lists)) if isinstance(x, core.TensorList) else next(values) for x in loop.state
    ]
    return [*results, *stacked[: len(slices)]]


def _separate(before: Sequence[Item], after: Sequence[Item]) -> tuple[list[Value], list[Value]]:
    """The new tensors of the state, and the one tensor appended to each of its sequences."""
    updated, appended = [], []
    for old, new in zip(before, after, strict=True):
        if isinstance(new, core.Tail) and new.of is old and len(new.items) == 1:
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
    carried: list[Value]
    start: int
    go: Value
    updated: list[Value]
    slices: list[Value]

    def closed(self, outputs: Sequence[Value]) -> tuple[core.Graph, tuple[Value, ...]]:
        """A body whose state is (going, index, *carried), and the outer values it uses."""
        graph = core.close_body([self.going, self.index, *self.carried], outputs)
        return graph, graph.inputs[2 + len(self.carried) :]


def _iterate(loop: _Loop, body: _Traced, initial: list[Value]) -> tuple[Sequence[Value], Sequence[Value]]:
    """The final state and the scan outputs."""
    begin = core.constant(True) if loop.condition is None else loop.condition
    state = [begin, core.constant(0, dtypes.INT64), *initial]
    count, bound = len(state), loop.bound

    def scan(length: Size, outputs: Sequence[Value]) -> tuple[Value, ...]:
        graph, outer = body.closed(outputs)
        return core.apply_many(core.Scan(graph, length, count, 0), *state, *outer)

    step = [body.go, body.index + 1, *body.updated]
    exits_early = not (_is_true(loop.condition) and _is_true(body.go))
    if not exits_early and loop.limit is not None and (bound is not None or body.slices):
        results = scan(core.read_size(core.maximum(loop.limit, 0)), [*step, *body.slices])
        return results[2:count], results[count:]
    if bound is not None and core.at_most(bound, MAX_MASKED_TRIPS) is not False:
        idle = [body.going, body.index, *body.carried, *(core.full(y.shape, 0, y.dtype) for y in body.slices)]
        results = scan(bound, core.join_branches(body.going, [*step, *body.slices], idle, body.start))
        trips = core.read_size(results[1]) if body.slices else 0
        return results[2:count], [core.narrow(y, 0, 0, trips) for y in results[count:]]
    limit = loop.limit
    graph, outer = body.closed(step if limit is None else [body.go & (step[1] < limit), *step[1:]])
    results = core.apply_many(
        core.While(graph), begin if limit is None else begin & (limit > 0), *state[1:], *outer
    )
    if body.slices:  # now that the number of trips is known, take them again and keep the slices
        results = scan(core.read_size(results[1]), [*step, *body.slices])
    return results[2:count], results[count:]


def _unrolled(loop: _Loop) -> list[Item]:
    """With a known condition this is one long program. Otherwise each iteration is a stage."""
    resolver = core.current_scope().resolver
    limit = None if loop.limit is None else int(core.read(loop.limit))
    go, state, rows = loop.condition, list(loop.state), list[list[Value]]()
    staged = False
    for trip in count():
        if limit is not None and trip >= limit:
            break
        if go is not None and go.data is None:
            staged = True
            resolver.keep(
                [go, *(x for item in state for x in core.tensors_in(item)), *(rows[-1] if rows else ())]
            )
        if go is not None and not core.read(go):
            break
        if trip == MAX_UNROLLED_TRIPS:
            raise UnsupportedError(f"its body cannot be compiled as a loop, and runs over {trip:,} times")
        index = np.array(trip, np.int64)
        go, state, slices = loop.step(resolver.feed(index) if staged else core.constant(index), state)
        rows.append(slices)
    return [*state, *([core.stack(column) for column in zip(*rows, strict=True)] if rows else _no_rows(loop))]


def _no_rows(loop: _Loop) -> list[Value]:
    """The scan outputs of no trips, with the shape that a first trip would give if that can be told."""
    try:
        types = [y.type for y in loop.step(core.parameter(_COUNTER), loop.state)[2]]
    except SPECULATION_ERRORS:
        declared = loop.body.output_dtypes[1 + len(loop.state) :]
        types = [TensorType(dtypes.FLOAT32 if dtype is None else dtype, ()) for dtype in declared]
    return [core.full((0, *type_.shape), 0, type_.dtype) for type_ in types]


def _placeholders(loop: _Loop) -> list[Item]:
    """At load: values of the right types, with a new symbol for each size that the body changes."""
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
