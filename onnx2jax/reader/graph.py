"""The checked ONNX graph. Its tensor names are unique across subgraphs, and its nodes are in order."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx

from onnx2jax.core import InvalidModelError, Kind, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.reader.limits import check_rank


@dataclass(frozen=True)
class Declared:
    """A type as the file states it. `dtype` and `shape` describe the innermost tensors."""

    name: str
    kinds: tuple[Kind, ...] = ("tensor",)  # outermost first
    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None


def declared(name: str, proto: onnx.TypeProto) -> Declared:
    kinds: list[Kind] = []
    while True:
        match proto.WhichOneof("value"):
            case "sequence_type":
                kinds.append("sequence")
                proto = proto.sequence_type.elem_type
            case "optional_type":
                kinds.append("optional")
                proto = proto.optional_type.elem_type
            case "map_type":
                kinds.append("map")
                proto = proto.map_type.value_type
            case _:
                break
    tensor = proto.sparse_tensor_type if proto.HasField("sparse_tensor_type") else proto.tensor_type
    dtype = dtypes.from_onnx(tensor.elem_type) if tensor.elem_type else None
    check_rank(len(tensor.shape.dim))
    shape = tuple(map(_declared_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(name, (*kinds, "tensor"), dtype, shape)


def _declared_size(dim: onnx.TensorShapeProto.Dimension) -> int | str | None:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?", "-1", "None", "*") else str(dim.dim_param)


@dataclass(frozen=True, eq=False, slots=True)
class OnnxNode:
    """A node with its attributes decoded. An omitted input or output has the empty name."""

    name: str
    domain: str
    op_type: str
    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, object]
    number: int  # unique in the model, and the same whatever is pruned
    attribute_protos: Sequence[onnx.AttributeProto] = field(repr=False)
    notes: Sequence[onnx.StringStringEntryProto] = field(default=(), repr=False)  # its `metadata_props`
    _needs: tuple[str, ...] | None = field(default=None, init=False, repr=False)

    @property
    def subgraphs(self) -> list[OnnxGraph]:
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]

    @property
    def needs(self) -> tuple[str, ...]:
        """The node's inputs, and the outer tensors that its subgraphs use."""
        if (needs := self._needs) is None:  # a `cached_property` would cost each node a dict
            needs = (*filter(None, self.inputs), *(name for x in self.subgraphs for name in x.captures))
            object.__setattr__(self, "_needs", needs)
        return needs

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def __str__(self) -> str:
        return f'node "{self.name}" ({self.operator}, opset {self.opset})'


@dataclass(frozen=True, eq=False)
class OnnxGraph:
    inputs: tuple[Declared, ...]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[Declared, ...]

    @cached_property
    def last_use(self) -> dict[str, int]:
        """For each tensor that is used, the position of the last node to need it."""
        uses = {name: position for position, node in enumerate(self.nodes) for name in node.needs}
        return uses | {output.name: len(self.nodes) for output in self.outputs}

    @cached_property
    def defined(self) -> tuple[str, ...]:
        """The graph's inputs, and the outputs of its own nodes."""
        return (*(x.name for x in self.inputs), *(y for node in self.nodes for y in node.outputs if y))

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """The outer tensors and the weights that the graph uses but does not define."""
        own = set(self.defined)
        return tuple(name for name in self.last_use if name not in own)

    def all_nodes(self) -> list[OnnxNode]:
        """The nodes of the graph and its subgraphs. A subgraph's come before the node that holds it."""
        nodes: list[OnnxNode] = []
        for node in self.nodes:
            for graph in node.subgraphs:
                nodes += graph.all_nodes()
            nodes.append(node)
        return nodes


def pruned(graph: OnnxGraph, given: Collection[str] = ()) -> OnnxGraph:
    """The graph without the nodes that no output needs. The tensors in `given` need no node."""
    needed = {output.name for output in graph.outputs}
    nodes = []
    for node in reversed(graph.nodes):
        if any(name in needed and name not in given for name in node.outputs):
            nodes.append(node)
            needed.update(node.needs)
    return replace(graph, nodes=tuple(reversed(nodes)))


def in_order(nodes: Sequence[OnnxNode]) -> tuple[OnnxNode, ...]:
    """Sorts nodes so that producers come before consumers, and otherwise keeps the file's order."""
    producer = {name: i for i, node in enumerate(nodes) for name in node.outputs}
    if all(producer.get(name, -1) < i for i, node in enumerate(nodes) for name in node.needs):
        return tuple(nodes)
    waiting = [{producer[name] for name in node.needs if name in producer} for node in nodes]
    consumers: list[list[int]] = [[] for _ in nodes]
    for i, producers in enumerate(waiting):
        for j in producers:
            consumers[j].append(i)
    ready = [i for i, producers in enumerate(waiting) if not producers]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for i in consumers[done]:
            waiting[i].remove(done)
            if not waiting[i]:
                heapq.heappush(ready, i)
    if len(order) < len(nodes):
        stuck, seen = next(i for i, producers in enumerate(waiting) if producers), set()
        while stuck not in seen:
            seen.add(stuck)
            stuck = min(waiting[stuck])
        raise InvalidModelError(f"the graph has a cycle: {nodes[stuck]} depends on its own output")
    return tuple(nodes[i] for i in order)
