"""Gives each BatchNormalization its own weights, where an exporter has stored equal tensors once.

In a network that has not been trained, that joins the statistics, scales and biases of many layers.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx2jax.core.dtypes import Array
from onnx2jax.expand.layers import LAYERS
from onnx2jax.reader import OnnxModel, OnnxNode
from onnx2jax.reader.building import Names
from onnx2jax.reader.exporters import Notes
from onnx2jax.surgery.scopes import node_modules
from onnx2jax.surgery.statistics import NORM, before, is_statistic


@dataclass(frozen=True)
class Untie:
    """Adds weights. One that has the name of a node's output takes that node's place."""

    weights: tuple[tuple[str, str], ...]  # a tensor's name, and its weight's
    operands: tuple[
        tuple[int, int, str], ...
    ] = ()  # a node's number, a position, and the tensor to use there

    def __call__(self, model: OnnxModel) -> OnnxModel:
        own, operands = dict(self.weights), {(number, i): name for number, i, name in self.operands}
        nodes = tuple(
            replace(node, inputs=tuple(operands.get((node.number, i), x) for i, x in enumerate(node.inputs)))
            for node in model.graph.nodes
            if own.keys().isdisjoint(node.outputs)
        )
        return replace(
            model,
            graph=replace(model.graph, nodes=nodes),
            weights={**model.weights, **own},
            main_weights=(*model.main_weights, *own),
        )


def untied(model: OnnxModel, arrays: Mapping[str, Array]) -> tuple[OnnxModel, dict[str, Array]]:
    arrays = dict(arrays)
    for find in (_copies, _merged_operands):
        change, sources = find(model)
        if sources:
            model = model.changed(change)
            arrays |= {weight: arrays[sources[tensor]] for tensor, weight in change.weights}
    return model, arrays


def _copies(model: OnnxModel) -> tuple[Untie, dict[str, str]]:
    """PyTorch's TorchScript exporter keeps the other tensors' names, as an Identity of the one."""
    nodes = model.graph.nodes
    makers = {y: node for node in nodes for y in node.outputs}
    copies = [y for y in makers if makers[y].operator == "Identity"]
    origins = {y: model.weights.get(before(y, makers, "Identity")) for y in copies}
    operands = {before(x, makers, "Cast") for node in nodes if node.operator == NORM for x in node.inputs[1:]}
    joined = {origins.get(x) or model.weights.get(x) for x in operands}
    sources = {y: weight for y, weight in origins.items() if weight is not None and weight in joined}
    names = Names(model.weights.values())
    return Untie(tuple((y, names.new(y)) for y in sources)), sources


def _merged_operands(model: OnnxModel) -> tuple[Untie, dict[str, str]]:
    """The dynamo exporter leaves no trace, but that a statistic also serves as something else."""
    nodes = model.graph.nodes
    uses = [(node, i, x) for node in nodes for i, x in enumerate(node.inputs) if x in model.weights]
    statistics = {x for node, i, x in uses if is_statistic(node, i)}
    merged = statistics & {x for node, i, x in uses if not is_statistic(node, i)}
    modules = node_modules(model, Notes(model)) if merged else {}
    names, operands = Names.of(model), []
    made: dict[tuple[str, str], str] = {}  # a module that runs twice keeps one of each
    for node, i, x in uses:
        if x in merged and node.operator == NORM and i and (name := _own_name(node, i, modules)) != x:
            made[name, x] = made.get((name, x)) or names.new(name)
            operands.append((node.number, i, made[name, x]))
    sources = {tensor: model.weights[x] for (_, x), tensor in made.items()}
    return Untie(tuple((tensor, tensor) for tensor in sources), tuple(operands)), sources


def _own_name(node: OnnxNode, position: int, modules: Mapping[OnnxNode, tuple[str, ...]]) -> str:
    return ".".join((*(modules.get(node) or [node.name]), LAYERS[NORM][position]))
