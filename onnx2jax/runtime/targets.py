"""Which targets a call may run on."""

import inspect
from collections.abc import Iterable, Iterator
from itertools import pairwise

import jax

from onnx2jax.rewrite.target import CPU, GPU, TPU, Target
from onnx2jax.runtime.inputs import is_traced

TARGETS = {"cpu": CPU, "gpu": GPU, "tpu": TPU}


def target_of(arrays: Iterable[object]) -> Target:
    """Where JAX would run a program on these: with a committed array, or else on the default device."""
    placed = (x for x in arrays if isinstance(x, jax.Array) and not is_traced(x) and x.committed)
    device = next((next(iter(x.sharding.device_set)) for x in placed), jax.default_device.value)
    return TARGETS.get(jax.default_backend() if device is None else getattr(device, "platform", device), GPU)


def traced_targets(likeliest: Target) -> tuple[Target, ...]:
    """A trace does not know where it will run: on any platform of this process, or once exported, on any."""
    others = TARGETS.values() if _is_exporting() else (TARGETS.get(jax.default_backend(), GPU), CPU)
    return tuple(dict.fromkeys((likeliest, *others)))


def _is_exporting() -> bool:
    """Whether `jax.export`, or the user's own `jit(f).trace(...)`, began this trace.

    JAX names the platforms only after tracing, so the call stack is all there is to go by. A wrong answer
    costs speed alone, since every target's program runs everywhere.
    """
    calls = [(module, function) for module, function in callers() if not module.endswith("traceback_util")]
    return any(
        module.startswith("jax.")
        and ("export" in module or ("trace" in function and not caller.startswith("jax.")))
        for (module, function), (caller, _) in pairwise(calls)
    )


def callers() -> Iterator[tuple[str, str]]:
    """The module and the function of each frame on the stack, from the one that iterates outwards."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
