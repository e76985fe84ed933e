"""Times the forms of a convolution or a product on this machine, and keeps the times in a cache folder."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Value, dtypes
from onnx2jax.lowering import Context
from onnx2jax.measuring.timing import Call, Schedule, machine, race
from onnx2jax.rewrite.choice import Choice, Form
from onnx2jax.rewrite.target import CPU
from onnx2jax.runtime.variant import Variant
from onnx2jax.runtime.weights import Weights

_DOUBT = 2  # the estimates cannot tell apart forms within this factor
_MARGIN = 1.05  # by which a form must beat the estimates' choice, since a timing is noisy too
_SCHEDULE = Schedule(rounds=7, seconds=0.01)
_CACHE_BYTES = 2**25  # more than a processor's caches hold
_MAX_COPIES = 8


class Tuner:
    """Picks a form by timing those that the estimates cannot tell apart. `met` has the times so far."""

    def __init__(self) -> None:
        self.met: dict[str, tuple[Choice, Mapping[str, float]]] = {}

    def __call__(self, choice: Choice) -> str:
        least = choice.estimates[choice.cheapest]
        names = [name for name, cost in choice.estimates.items() if cost <= _DOUBT * least]
        if len(names) == 1 or choice.x.dtype != dtypes.FLOAT32:
            return choice.cheapest
        key = repr((choice.op, choice.x.shape, choice.weight.shape, names))
        if key not in self.met:
            self.met[key] = choice, _stored_times(key, choice, names)
        return fastest(choice, self.met[key][1])

    def __repr__(self) -> str:
        return "Tuner()"

    def __reduce__(self) -> tuple[object, ...]:
        return Tuner, ()


def fastest(choice: Choice, seconds: Mapping[str, float]) -> str:
    return min(seconds, key=lambda name: seconds[name] * (1 if name == choice.cheapest else _MARGIN))


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "onnx2jax", "tuning")


@cache
def _machine() -> str:
    found = machine(jax.local_devices(backend="cpu")[0])
    return repr((found["processor"], found["cores"], CPU.lanes, jax.__version__))


def _stored_times(key: str, choice: Choice, names: list[str]) -> dict[str, float]:
    """Reads the times of a choice, or measures them. Each has its own file, so processes need no lock."""
    path = cache_folder() / f"{hashlib.blake2b((_machine() + key).encode(), digest_size=16).hexdigest()}.json"
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads(path.read_bytes())
        if all(0 < stored[name] < np.inf for name in names):
            return {name: stored[name] for name in names}
    seconds = {name: x.seconds for name, x in race(contenders(choice, names), _SCHEDULE).items()}
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(seconds))
    return seconds


def contenders(choice: Choice, names: Iterable[str]) -> dict[str, Call]:
    """A call to time for each form, as it runs inside a network. All get the same random operands."""
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(core.static(y.shape), np.float32) for y in (choice.x, choice.weight))
    return {name: _contender(_between_layers(choice, choice.forms[name]), x, weight) for name in names}


def _between_layers(choice: Choice, form: Form) -> Graph:
    """The form's graph, with elementwise work on both sides, which some forms fuse with."""

    def activated(x: Value) -> Value:
        return core.maximum(x, 0)

    x, weight = core.parameter(choice.x.type), core.apply(core.Weight("weight", choice.weight.type))
    return Graph((x,), (activated(form(activated(x), weight)),))


def _contender(graph: Graph, x: dtypes.Array, weight: dtypes.Array) -> Call:
    """A call that takes copies of the weight in turn, since other layers would push it out of the caches."""
    device = jax.local_devices(backend="cpu")[0]
    with jax.core.eval_context(), jax.default_device(device):
        variant = Variant(graph, CPU, Context())
        ready = Weights({"weight": jax.device_put(weight)}, {}, {}).prepared(variant.preparation).values()
        count = min(_CACHE_BYTES // weight.nbytes + 1, _MAX_COPIES)
        copies = itertools.cycle([[jax.device_put(np.array(w)) for w in ready] for _ in range(count)])
        data = jax.device_put(x, device)

    def call() -> object:
        with jax.core.eval_context():
            return jax.block_until_ready(variant.direct(*next(copies), data))

    return call
