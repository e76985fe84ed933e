"""Plans: which programs run for a signature, and which integers are read between them.

Most plans are one step. Where a shape depends on data, a step ends in a value that is read, and what
follows depends on it, so a plan is a tree with a branch for each value seen. A call walks the tree.
Where it leaves it, the planner expands the model again, and adds the new steps. A user's edit of a tensor
runs between two steps, and the shape of its result picks the branch in the same way.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import jax
import numpy as np

from onnx2jax.core import Graph
from onnx2jax.core.dtypes import Array, DType
from onnx2jax.runtime.inputs import Signature, Slot, Tensor
from onnx2jax.runtime.store import Store

_STEP_COST = 8  # nodes that a step itself is worth


def concrete(array: Tensor) -> Array | None:
    try:
        return np.asarray(array)
    except jax.errors.TracerArrayConversionError:
        return None


@dataclass(frozen=True, eq=False)
class Step:
    """One XLA program, or one run of host ops between two."""

    graph: Graph
    on_host: bool
    inputs: tuple[Slot, ...]  # where the call keeps each input of the graph
    outputs: tuple[Slot, ...]  # and where each output goes
    constants: Mapping[Slot, Array]  # inputs that the plan itself supplies
    reads: bool  # whether the first output picks the next step

    def outcome(self, results: Sequence[Tensor]) -> Hashable:
        value = concrete(results[0]) if self.reads else None
        return None if value is None else tuple(value.flat) if value.dtype == object else value.tobytes()


@dataclass(frozen=True, eq=False)
class Edit:
    """Passes a tensor through the function that the call has for its name."""

    name: str
    dtype: DType
    input: Slot
    output: Slot


# Makes one output of the model from the arrays of a call.
Assembler: TypeAlias = Callable[[Mapping[Slot, Tensor]], object]
Ending: TypeAlias = tuple[Assembler, ...]
# A place in the tree: a root, or a step and what was read after it.
Position: TypeAlias = Signature | tuple[Step | Edit, Hashable]


def following(store: Store, position: Position) -> Step | Edit | Ending | None:
    """What comes next at a position, if that has been planned."""
    return cast(Step | Edit | Ending | None, store.plans.get(position))


def add_to_plan(store: Store, position: Position, entry: Step | Edit | Ending) -> object:
    """Gives the entry, or the one that another thread has added there first.

    Steps with equal graphs share one, as the trips of a loop do, and only the first pays for it.
    """
    cost = _STEP_COST
    if isinstance(entry, Step) and not entry.on_host:
        graph = store.graphs.setdefault(entry.graph.digest, entry.graph)
        cost += len(graph.nodes) * (graph is entry.graph)
        entry = replace(entry, graph=graph)
    return store.plans.add(position, entry, cost)
