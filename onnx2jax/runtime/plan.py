"""Plans: what a call with given input shapes does.

Most plans are one stage. Where a shape depends on data, a stage ends in a value that is read, and
what follows depends on it, so a plan is a tree of steps with a branch for each value seen. A call
walks the tree. Where it leaves it, the model is expanded again, and the new steps are added.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import jax
import numpy as np

from onnx2jax.core.dtypes import Array
from onnx2jax.runtime.cache import Cache
from onnx2jax.runtime.inputs import Tensor
from onnx2jax.runtime.stage import DeviceStage, HostStage

MAX_SIGNATURES = 64
MAX_STAGES = 256
MAX_BRANCHES = 64

# Makes one output of the model from the arrays of a call: its inputs, then each step's results.
Assembler: TypeAlias = Callable[[Sequence[Tensor]], object]


def concrete(array: Tensor) -> Array | None:
    try:
        return np.asarray(array)
    except jax.errors.TracerArrayConversionError:
        return None


@dataclass(eq=False)
class Step:
    stage: DeviceStage | HostStage
    operands: tuple[int | Array, ...]  # positions among the call's arrays, or the arrays themselves
    uses_key: bool
    reads: bool  # whether the first result picks the next step
    following: "Cache[Hashable, Step | Ending]" = field(default_factory=lambda: Cache(MAX_BRANCHES))

    def outcome(self, results: Sequence[Tensor]) -> Hashable:
        if not self.reads:
            return ()
        value = concrete(results[0])
        return None if value is None else tuple(value.flat) if value.dtype == object else value.tobytes()


@dataclass(eq=False)
class Ending:
    outputs: tuple[Assembler, ...]


class Plans:
    """Shared by all models with one digest, and dropped with the last of them."""

    def __init__(self) -> None:
        self.first_steps: Cache[Hashable, Step | Ending] = Cache(MAX_SIGNATURES)
        self.stages: Cache[str, DeviceStage] = Cache(MAX_STAGES)


_plans: weakref.WeakValueDictionary[str, Plans] = weakref.WeakValueDictionary()


def plans_for(digest: str) -> Plans:
    return _plans.setdefault(digest, Plans())
