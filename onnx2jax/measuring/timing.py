"""How everything is timed, by the tuner, by `onnx2jax bench` and by the benchmark suite."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

import jax

from onnx2jax.rewrite.target import core_count

Call: TypeAlias = Callable[[], object]

_SETTLE_SECONDS = 0.2  # an engine's threads spin for a while after its last call, and would slow the next


@dataclass(frozen=True)
class Schedule:
    rounds: int = 5
    seconds: float = 0.4  # for each contender in each round


@dataclass(frozen=True)
class Timing:
    rounds: tuple[float, ...]  # the median seconds of a call, in each round

    @property
    def seconds(self) -> float:
        return statistics.median(self.rounds)

    def over(self, other: "Timing") -> float:
        """The ratio is taken within each round, so that a drift in the machine's speed cancels."""
        return statistics.median(a / b for a, b in zip(self.rounds, other.rounds, strict=True))


def time_once(call: Call) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def race(contenders: Mapping[str, Call], schedule: Schedule) -> dict[str, Timing]:
    """Times the contenders in alternating rounds. Each must return only when its work is done."""
    for call in contenders.values():
        call()  # compiles
    rounds = [
        [_median_seconds(x, schedule.seconds) for x in contenders.values()] for _ in range(schedule.rounds)
    ]
    return {name: Timing(times) for name, times in zip(contenders, zip(*rounds, strict=True), strict=True)}


def awaited(function: Callable[..., object], /, *args: object) -> Call:
    """A contender from a JAX function, which by itself returns before its results exist."""
    return lambda: jax.block_until_ready(function(*args))


def _median_seconds(call: Call, seconds: float) -> float:
    time.sleep(_SETTLE_SECONDS if seconds >= _SETTLE_SECONDS else seconds / 10)
    call()
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def machine(device: jax.Device) -> dict[str, str | int]:
    """What a reader needs to know beside any timing."""
    wanted = ("jax", "onnxruntime", "onnxruntime-gpu", "torch")
    versions = {name: found.version for name in wanted for found in metadata.distributions(name=name)}
    hardware = {"device": device.device_kind, "processor": _processor(), "cores": core_count()}
    return {**hardware, "python": platform.python_version(), **versions}


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())
