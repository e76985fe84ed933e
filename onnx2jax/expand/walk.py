"""The walk over a graph and its subgraphs."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Item, Value
from onnx2jax.core.dtypes import DType
from onnx2jax.expand.nodes import Operators, call_operator, check_against_schema, naming, operator_of
from onnx2jax.reader import OnnxGraph, OnnxNode


@dataclass
class Frame:
    """A graph that is being expanded, with its tensors so far and the position of the current node."""

    graph: OnnxGraph
    items: ChainMap[str, Item]
    position: int = 0


class Expansion:
    """One expansion of a model. It runs within a `core.Scope`.

    A tensor of the main graph that is named in `edits` is replaced with that function's result.
    """

    def __init__(self, custom: Operators, edits: Mapping[str, Callable[[Item], Item]] | None = None) -> None:
        self.custom = custom
        self._edits = edits or {}
        self.frames: list[Frame] = []

    def run(self, graph: OnnxGraph, given: Mapping[str, Item]) -> ChainMap[str, Item]:
        """Expands `graph` and returns all its tensors. `given` has its inputs, and any weights."""
        items = self.frames[-1].items.new_child(dict(given)) if self.frames else ChainMap(dict(given))
        self.frames.append(frame := Frame(graph, items))
        try:
            self._edit(given, items)
            for frame.position, node in enumerate(graph.nodes):
                self.expand_node(node, items)
                self._edit(node.outputs, items)
        finally:
            self.frames.pop()
        return items

    def _edit(self, names: Iterable[str], items: ChainMap[str, Item]) -> None:
        for name in names if self._edits and len(self.frames) == 1 else ():
            if name in self._edits and name in items:
                items[name] = self._edits[name](items[name])

    def expand_node(self, node: OnnxNode, items: ChainMap[str, Item]) -> None:
        operator = operator_of(node, self.custom)
        assert operator is not None
        with naming(node), core.within(replace(core.current_scope(), stream=node.number)):
            inputs = [items[name] if name else None for name in node.inputs]
            if (node.domain, node.op_type) not in self.custom:
                check_against_schema(node, operator, inputs)
            results = call_operator(
                node, operator, inputs, lambda graph: _Subgraph(self, graph), self.used(node)
            )
        items.update(
            (name, item)
            for name, item in zip(node.outputs, results, strict=False)
            if name and item is not None
        )

    def used(self, node: OnnxNode) -> Collection[str]:
        """The outputs that the current node must give."""
        return [name for name in node.outputs if name in self.frames[-1].graph.last_use]

    def results(self, graph: OnnxGraph, items: Mapping[str, Item]) -> list[Item]:
        return [items[output.name] for output in graph.outputs]

    def live_values(self) -> list[Value]:
        """The values that the current node, or a later one, will use."""
        return [
            value
            for frame in self.frames
            for name, item in frame.items.maps[0].items()
            if frame.graph.last_use.get(name, -1) >= frame.position
            for value in core.tensors_in(item)
        ]


@dataclass(frozen=True)
class _Subgraph:
    expansion: Expansion
    graph: OnnxGraph

    def __call__(self, *inputs: Item) -> list[Item]:
        if len(inputs) != len(self.graph.inputs):
            raise InvalidModelError(f"its subgraph takes {len(self.graph.inputs)} inputs, not {len(inputs)}")
        given = {x.name: item for x, item in zip(self.graph.inputs, inputs, strict=True)}
        return self.expansion.results(self.graph, self.expansion.run(self.graph, given))

    @property
    def input_ranks(self) -> Sequence[int | None]:
        return [None if x.shape is None else len(x.shape) for x in self.graph.inputs]

    @property
    def output_dtypes(self) -> Sequence[DType | None]:
        return [output.dtype for output in self.graph.outputs]
