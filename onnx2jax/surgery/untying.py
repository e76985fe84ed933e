"""Gives each layer its own weights, where an exporter has stored equal tensors once.

In a network that has not been trained, that joins the statistics, scales and biases of many layers, and
may join a parameter with a number from the source. Training would then move them as one.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.expand.layers import LAYERS, Use
from onnx2jax.expand.literals import is_uniform
from onnx2jax.reader import OnnxModel, OnnxNode
from onnx2jax.reader.building import Names
from onnx2jax.reader.exporters import ModulePath, Notes, common_path, is_generated, path_of, traced_arguments
from onnx2jax.surgery.scopes import node_modules
from onnx2jax.surgery.statistics import NORM, before, is_statistic


@dataclass(frozen=True)
class Untie:
    """A change that adds weights. One that has the name of a node's output takes that node's place."""

    weights: tuple[tuple[str, str], ...]  # a tensor's name, and its weight's
    # A node's number, a position, and the tensor to use there.
    operands: tuple[tuple[int, int, str], ...] = ()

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


_Found: TypeAlias = tuple[Untie, dict[str, str]]  # with the weight that each new tensor is a copy of


def untied(
    model: OnnxModel, arrays: Mapping[str, Array], *, every_batch_norm: bool
) -> tuple[OnnxModel, dict[str, Array]]:
    """Gives a weight of its own to each tensor that a file from PyTorch shows to have been merged.

    With `every_batch_norm`, it also separates what BatchNormalization nodes share in any file.
    """
    arrays, notes = dict(arrays), Notes(model)
    finders: list[Callable[[OnnxModel], _Found]] = []
    if notes.is_from_pytorch:
        finders += [partial(_named_copies, arrays), partial(_traced_operands, arrays, notes)]
    if notes.is_from_pytorch or every_batch_norm:
        finders += [_batch_norm_copies, _merged_operands]
    for find in finders:
        change, sources = find(model)
        if sources:
            model = model.changed(change)
            arrays |= {weight: arrays[sources[tensor]].copy() for tensor, weight in change.weights}
    return model, arrays


def _copies(model: OnnxModel) -> dict[str, str]:
    """Maps each result of an Identity of a weight to that weight.

    The TorchScript exporter stores one of several equal tensors, and keeps the others' names as Identities.
    """
    makers = {y: node for node in model.graph.nodes if node.operator == "Identity" for y in node.outputs}
    origins = {y: before(y, makers, "Identity") for y in makers}
    return {y: model.weights[x] for y, x in origins.items() if x in model.weights}


def _as_weights(model: OnnxModel, copies: dict[str, str]) -> _Found:
    names = Names(model.weights.values())
    return Untie(tuple((y, names.new(y)) for y in copies)), copies


def _named_copies(arrays: Mapping[str, Array], model: OnnxModel) -> _Found:
    """The copies that stand for other parameters.

    A layer that runs twice also has its folded weight copied. So a copy with a made-up name counts only
    if it is as uniform as an untrained bias.
    """
    outputs = {y.name for y in model.graph.outputs}

    def is_parameter(name: str, x: Array) -> bool:
        is_own = not is_generated(name) or (name.startswith("onnx::") and is_uniform(x))
        return x.dtype in dtypes.STANDARD_FLOATS and name not in outputs and is_own

    return _as_weights(model, {y: key for y, key in _copies(model).items() if is_parameter(y, arrays[key])})


def _batch_norm_copies(model: OnnxModel) -> _Found:
    """All copies of the weights that some BatchNormalization uses."""
    nodes, copies = model.graph.nodes, _copies(model)
    makers = {y: node for node in nodes for y in node.outputs}
    operands = {before(x, makers, "Cast") for node in nodes if node.operator == NORM for x in node.inputs[1:]}
    joined = {copies.get(x) or model.weights.get(x) for x in operands}
    return _as_weights(model, {y: weight for y, weight in copies.items() if weight in joined})


def _traced_operands(arrays: Mapping[str, Array], notes: Notes, model: OnnxModel) -> _Found:
    """The uses of a tensor that, by the dynamo exporter's notes on their nodes, were uses of another."""
    uses: defaultdict[str, list[Use]] = defaultdict(list)
    for node in model.graph.nodes if notes.state else ():
        for i, x in enumerate(node.inputs):
            if x in model.weights and arrays[model.weights[x]].dtype in dtypes.STANDARD_FLOATS:
                uses[x].append(Use(node, i))
    trace, names, operands = _Trace(model, notes), Names.of(model), []
    made: dict[tuple[str, object], str] = {}
    for x, all_uses in uses.items():
        if len(all_uses) < 2 or not (x in notes.state or notes.parameter_behind(x)):
            continue
        owners = [trace.owner(use, is_uniform(arrays[model.weights[x]])) for use in all_uses]
        kept = x if x in owners else owners[0]
        for (node, i), owner in zip(all_uses, owners, strict=True):
            if owner != kept:
                name = owner if isinstance(owner, str) else f"{x}#{len(made) + 1}"
                made[x, owner] = made.get((x, owner)) or names.new(name)
                operands.append((node.number, i, made[x, owner]))
    sources = {tensor: model.weights[x] for (x, _), tensor in made.items()}
    return Untie(tuple((tensor, tensor) for tensor in sources), tuple(operands)), sources


class _Trace:
    """Reads the PyTorch calls that the dynamo exporter notes on its nodes."""

    def __init__(self, model: OnnxModel, notes: Notes) -> None:
        self._model, self._notes = model, notes
        self._state = {x.argument: name for name, x in notes.state.items()}

    def owner(self, use: Use, may_be_untrained: bool) -> str | ModulePath:
        """The name of the tensor that PyTorch had at this input, or else the module that it belonged to."""
        node, stored, notes = use.node, use.node.inputs[use.position], self._notes
        arguments = traced_arguments(node)
        given = [self._state[x] for x in arguments if x in self._state]
        positions = [i for i, x in enumerate(node.inputs) if x in self._model.weights]
        scopes = notes.scopes.get(node.name, ())
        is_group_norm = node.op_type == "InstanceNormalization" and "group_norm" in "".join(scopes[-1:])
        has_data_alone = len(arguments) == 1 and not given and len(positions) < len(node.inputs)
        if may_be_untrained and (is_group_norm or has_data_alone):
            return f"{stored}/Constant_output_0"  # the call had a number, or nothing
        is_bias = node.op_type == "Add" and len(positions) == 1 and bool(self._state.keys() & arguments[-1:])
        if stored in notes.state and given and (len(positions) == len(given) or is_bias):
            own = given[-1] if is_bias else given[positions.index(use.position)]
            return stored if own in self._model.weights else own
        parameter, module = notes.parameter_behind(stored), path_of(scopes[-2]) if scopes[1:] else ()
        if parameter is None or parameter in given or not may_be_untrained:
            return stored
        home = path_of(parameter)[:-1]
        return stored if common_path([home, module]) in (home, module) else module


def _merged_operands(model: OnnxModel) -> _Found:
    """The operands of BatchNormalization that serve both as a statistic and as something else."""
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
