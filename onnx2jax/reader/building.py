"""What it takes to change a checked graph: unused names, new nodes, and a walk that replaces nodes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, count

import numpy as np
import onnx

from onnx2jax.core.dtypes import Array
from onnx2jax.reader.graph import OnnxGraph, OnnxNode
from onnx2jax.reader.model import OnnxModel


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    @staticmethod
    def of(model: OnnxModel) -> "Names":
        """Starts with the names of all of a model's tensors and weights taken."""
        return Names((*all_tensors(model.graph), *model.weights, *model.weights.values()))

    def new(self, stem: str) -> str:
        name = next(x for x in chain([stem], (f"{stem}_{n}" for n in count(2))) if x not in self._taken)
        self._taken.add(name)
        return name


def all_tensors(graph: OnnxGraph) -> set[str]:
    """The names of all tensors that the graph and its subgraphs use or define."""
    bodies = (body for node in graph.all_nodes() for body in node.subgraphs)
    return {name for each in (graph, *bodies) for name in (*each.defined, *each.captures)}


def node_beside(node: OnnxNode, op_type: str, opset: int, inputs: Sequence[str], output: str) -> OnnxNode:
    """A standard node that takes over a part of `node`'s work, and so has its number."""
    return OnnxNode(output, "", op_type, opset, tuple(inputs), (output,), {}, node.number, ())


def with_attributes(node: OnnxNode, **attributes: int | Array) -> OnnxNode:
    protos = [x for x in node.attribute_protos if x.name not in attributes]
    for name, value in attributes.items():
        stored = onnx.numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        protos.append(onnx.helper.make_attribute(name, stored))
    return replace(node, attributes={**node.attributes, **attributes}, attribute_protos=protos)


def with_nodes_replaced(graph: OnnxGraph, rule: Callable[[OnnxNode], Iterable[OnnxNode]]) -> OnnxGraph:
    """Replaces each node with those that `rule` returns for it, in order, and in subgraphs too."""
    nodes: list[OnnxNode] = []
    for node in graph.nodes:
        bodies = {
            name: with_nodes_replaced(x, rule)
            for name, x in node.attributes.items()
            if isinstance(x, OnnxGraph)
        }
        nodes += rule(replace(node, attributes={**node.attributes, **bodies}) if bodies else node)
    return replace(graph, nodes=tuple(nodes))
