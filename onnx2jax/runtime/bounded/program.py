"""The bounded program, which runs any sizes up to its bounds. Buckets, `padded` and decoders all use it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import jax
import jax.numpy as jnp

from onnx2jax import core
from onnx2jax.core import Graph, Item, Shape, Undecided, Value
from onnx2jax.expand.bounded import BoundedExpansion
from onnx2jax.lowering import sub_byte
from onnx2jax.padding import Bounds, GuardedGraph, fitted, pad_graph
from onnx2jax.runtime import faults
from onnx2jax.runtime.executable import Bound, Executable, LateBound, executable_for
from onnx2jax.runtime.host import numeric_ending
from onnx2jax.runtime.inputs import Forms, Slot, Tensor
from onnx2jax.runtime.keys import KEY, SEEDED_KEY
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.store import Store


@dataclass(frozen=True, eq=False)
class BoundedProgram:
    """A symbolic graph at some bounds.

    It takes the graph's inputs at their bounds, and then a vector of the real values of `symbols`. It gives
    the outputs at their bounds, and then whether they are valid: that needs all `claims` to hold.
    """

    symbolic: Graph
    symbols: Sequence[str]
    claims: Sequence[Value]
    bounds: Bounds
    zero_outputs: bool = True  # whether the outputs' padding is zeroed
    buffers: Mapping[Value, Shape] = field(default_factory=dict)  # inputs and outputs with room to spare

    @cached_property
    def graph(self) -> Graph:
        return self._padded(for_gradients=False)

    def executable(self, store: Store, options: Options) -> Executable:
        """Its executable, whose derivatives use a slower graph that keeps the padding out of them."""
        return executable_for(store, options, self.graph, partial(self._padded, for_gradients=True))

    def _padded(self, *, for_gradients: bool) -> Graph:
        graph = pad_graph(
            self.symbolic, self.symbols, self.claims, self.bounds,
            for_gradients=for_gradients, zero_outputs=self.zero_outputs, buffers=self.buffers,
        )  # fmt: skip
        pairs = zip(self.symbolic.outputs, graph.outputs, strict=False)
        outputs = [fitted(stored, self.buffers[y]) if y in self.buffers else stored for y, stored in pairs]
        return Graph(graph.inputs, (*outputs, graph.outputs[-1]))


def trace_bounded(
    program: Bound | LateBound, tensors: Sequence[Tensor], sizes: Sequence[Tensor]
) -> tuple[list[jax.Array], jax.Array]:
    """Adds a bounded program to the current trace. It gives the outputs, and whether they are valid."""
    vector = jnp.stack(sizes, dtype=jnp.int32) if sizes else jnp.zeros(0, jnp.int32)
    (*outputs, valid), fault = program([*tensors, vector])
    if fault is not None:
        valid &= faults.reported(jnp.where(valid, fault, 0), program.executable.checks) == 0
    return outputs, valid


@dataclass(frozen=True, eq=False)
class BoundedModel:
    """A model that has been expanded once for all the sizes that its guards allow."""

    guarded: GuardedGraph
    slots: Mapping[Value, Slot]  # where a call keeps each input of the graph
    structure: jax.tree_util.PyTreeDef  # how its outputs form the model's, some of which may be lists or None

    @property
    def outputs(self) -> Sequence[Value]:
        return self.guarded.graph.outputs

    @property
    def keys(self) -> list[Slot]:
        """The slots of the random keys that it draws from."""
        return [slot for slot in self.slots.values() if slot in (KEY, SEEDED_KEY)]


def key_slots() -> dict[Value, Slot]:
    """New inputs for the two random keys."""
    return {core.parameter(core.KEY): KEY, core.parameter(core.KEY): SEEDED_KEY}


def expand_bounded(
    program: Program, forms: Forms, hints: Mapping[str, int], expansion: BoundedExpansion | None = None
) -> BoundedModel:
    """Expands a model on bounded sizes, or raises Undecided. `hints` has a typical value of each symbol."""
    expansion, keys, graph = (
        expansion or BoundedExpansion(program.operators, hints),
        key_slots(),
        program.graph,
    )
    items, inputs = program.items_for(forms)
    with expansion.guiding(*keys):
        results = expansion.results(graph, expansion.run(graph, items))
        outputs = [
            _as_tree(program.options.output(y.name, x)) for y, x in zip(graph.outputs, results, strict=True)
        ]
    return bounded_model(program, expansion, keys | inputs, outputs)


def bounded_model(
    program: Program, expansion: BoundedExpansion, slots: Mapping[Value, Slot], results: Sequence[object]
) -> BoundedModel:
    """Collects what an expansion has built. Of the random keys among the `slots`, it keeps those in use."""
    outputs, structure = jax.tree.flatten(results)
    sizes = (x.value for x in expansion.definitions.values() if x.value is not None)
    nodes = dict.fromkeys(core.ancestors([*outputs, *sizes, *expansion.claims]))
    if on_host := next(filter(core.runs_on_host, nodes), None):
        place = f'node "{on_host.origin}"' if on_host.origin else "the model"
        raise Undecided(f"{place} works on strings, maps or image files, unlike {numeric_ending(program)}")
    slots = {x: slot for x, slot in slots.items() if slot not in (KEY, SEEDED_KEY) or x.node in nodes}
    if {KEY, SEEDED_KEY} & {*slots.values()} and not jax.threefry_partitionable.value:
        raise Undecided("with jax_threefry_partitionable off, random numbers would depend on the bounds")
    graph = Graph(tuple(slots), tuple(outputs))
    guarded = GuardedGraph(
        graph, expansion.definitions, expansion.guards, expansion.choices, expansion.claims
    )
    return BoundedModel(guarded, slots, structure)


def _as_tree(item: Item | None) -> object:
    match item:
        case core.Maybe():
            return _as_tree(item.item)
        case core.TensorList():
            return list(item.items)
    return item.value if isinstance(item, core.Boxed) else item


def exposed(array: jax.Array, y: Value) -> Tensor:
    """An output in the type that the caller gets."""
    return sub_byte.exposed(array, y.dtype) if y.dtype in sub_byte.CARRIERS else array
