"""Times a stream of inputs whose sizes change, for `onnx2jax bench` and for the benchmark suite."""

import math
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from onnx2jax.cli.reference import Engine
from onnx2jax.model import Model

Inputs = Mapping[str, object]

_COMPILE_EVENTS = "/jax/core/compile/"  # tracing, lowering, and XLA's own work
_MAX_CALLS = 4  # at one size: too few for it to look like a size that keeps coming back


@dataclass(frozen=True)
class Visit:
    """The seconds that each call at one size took."""

    calls: tuple[float, ...]  # all but the last one compiled

    @property
    def compiled(self) -> bool:
        return len(self.calls) > 1

    @property
    def steady(self) -> float:
        return self.calls[-1]

    @property
    def compile(self) -> float:
        return sum(max(seconds - self.steady, 0.0) for seconds in self.calls)


def draw(ranges: Mapping[str, range], count: int, seed: int) -> list[dict[str, int]]:
    """Up to `count` different combinations of sizes, in random order.

    Each axis gets sizes spread evenly over its range, with both ends. They repeat only if it has too few.
    """
    rng, count = random.Random(seed), min(count, math.prod(map(len, ranges.values())))
    columns = [
        rng.sample([sizes[i * (len(sizes) - 1) // max(count - 1, 1)] for i in range(count)], count)
        if len(sizes) >= count
        else rng.sample([sizes[i % len(sizes)] for i in range(count)], count)
        for sizes in ranges.values()
    ]
    rows = dict.fromkeys(zip(*columns, strict=True))
    while len(rows) < count:
        rows[tuple(map(rng.choice, ranges.values()))] = None
    return [dict(zip(ranges, row, strict=True)) for row in rows]


@contextmanager
def _compilations() -> Iterator[list[str]]:
    """Yields a list that collects JAX's compilation events while the context is open."""
    events: list[str] = []

    def listen(event: str, duration_secs: float, **details: str | int) -> None:
        if event.startswith(_COMPILE_EVENTS):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def _timed(call: Callable[[Inputs], Inputs], inputs: Inputs) -> tuple[float, Inputs]:
    start = time.perf_counter()
    outputs = jax.block_until_ready(call(inputs))
    return time.perf_counter() - start, outputs


def visit(model: Model, inputs: Inputs) -> tuple[Visit, Inputs]:
    """Times calls of the model until one compiles nothing. Also returns the first call's outputs."""
    times: list[float] = []
    results: list[Inputs] = []
    with _compilations() as events:
        while not times or (events and len(times) < _MAX_CALLS):
            events.clear()
            seconds, outputs = _timed(model.run, inputs)
            times.append(seconds)
            results.append(outputs)
    return Visit(tuple(times)), results[0]


def time_peer(peer: Engine, stream: Sequence[Inputs]) -> list[tuple[float, Inputs]]:
    """The seconds and the outputs of each call. It runs the whole stream alone, after a call to warm up."""
    peer.run(stream[0])
    return [_timed(peer.run, inputs) for inputs in stream]
