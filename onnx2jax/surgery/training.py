"""Runs a graph as for training or as for inference, whichever it was exported for."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2jax.core import InputError
from onnx2jax.reader import Declared, OnnxGraph, OnnxModel, OnnxNode
from onnx2jax.reader.building import Names, all_tensors, node_beside, with_attributes, with_nodes_replaced
from onnx2jax.reader.schemas import NEWEST_OPSETS
from onnx2jax.runtime.program import Program
from onnx2jax.surgery.statistics import NORM, running_statistics, uncast


@dataclass(frozen=True)
class ForInference:
    """The mode in which Dropout does nothing, and BatchNormalization only reads its stored statistics."""

    def __call__(self, graph: OnnxGraph) -> OnnxGraph:
        return with_nodes_replaced(graph, _for_inference)


def _may_train(node: OnnxNode) -> bool:
    if node.operator not in ("Dropout", NORM):
        return False
    if node.opset < 7:
        return not node.attributes.get("is_test")
    if node.operator == NORM:
        return len(node.outputs) > 1 or bool(node.attributes.get("training_mode"))
    return any(node.inputs[2:])


def _for_inference(node: OnnxNode) -> Iterator[OnnxNode]:
    if not _may_train(node):
        yield node
    elif node.operator == "Dropout":
        yield with_attributes(node, is_test=1) if node.opset < 7 else replace(node, inputs=node.inputs[:2])
    else:
        yield _switched(replace(node, outputs=node.outputs[:1]), training=False)
        for name, stored in zip(node.outputs[1:], node.inputs[3:] * 2, strict=False):
            if name:
                yield node_beside(node, "Identity", node.opset, [stored], name)


def as_saved(program: Program) -> OnnxModel:
    """The model to write. One loaded for inference is saved for it, or the file would give other results."""
    model, mode = program.model, program.options.mode
    if isinstance(mode, ForInference) and any(map(_may_train, model.graph.all_nodes())):
        return model.changed(lambda model: replace(model, graph=mode(model.graph)))
    return model


@dataclass(frozen=True)
class ByBatch:
    """The mode in which BatchNormalization uses the batch's statistics.

    The graph also gives the new values of the running statistics in `returned`. A layer that runs twice
    updates its statistics twice, as in PyTorch.
    """

    returned: tuple[str, ...] = ()

    def __call__(self, graph: OnnxGraph) -> OnnxGraph:
        names, makers = Names(all_tensors(graph)), {y: node for node in graph.nodes for y in node.outputs}
        latest: dict[str, tuple[str, OnnxNode]] = {}

        def rule(node: OnnxNode) -> Iterator[OnnxNode]:
            if node.operator != NORM:
                yield node
                return
            inputs, outputs = list(node.inputs), [*node.outputs, *[""] * (3 - len(node.outputs))]
            for i, name in enumerate(node.inputs[3:]):
                if (stored := uncast(name, makers)) in self.returned:
                    inputs[3 + i] = latest[stored][0] if stored in latest else name
                    outputs[1 + i] = outputs[1 + i] or names.new(stored)
                    latest[stored] = outputs[1 + i], node
            yield _switched(replace(node, inputs=tuple(inputs), outputs=tuple(outputs)), training=True)

        graph = with_nodes_replaced(graph, rule)
        # As optionals they keep their type, where `dtype=` would round a tensor to 16 bits.
        ends = [
            node_beside(node, "Optional", NEWEST_OPSETS[""], [name], names.new(name))
            for name, node in map(latest.__getitem__, self.returned)
        ]
        outputs = (*graph.outputs, *(Declared(node.outputs[0]) for node in ends))
        return OnnxGraph(graph.inputs, (*graph.nodes, *ends), outputs)


def mode_for(training: object) -> ByBatch | ForInference | None:
    if not isinstance(training, bool | np.bool_ | None):
        raise InputError(f"training={training!r} is not one of True, False and None")
    return None if training is None else ByBatch() if training else ForInference()


def _switched(node: OnnxNode, *, training: bool) -> OnnxNode:
    """Sets a BatchNormalization's mode. From opset 7 to 13 its number of outputs does that instead."""
    if node.opset >= 14:
        return with_attributes(node, training_mode=int(training))
    return with_attributes(node, is_test=int(not training)) if node.opset < 7 else node


@dataclass(frozen=True)
class _Training:
    program: Program
    buffers: Sequence[str]


def in_training(program: Program) -> tuple[Program, Sequence[str]]:
    """The program for `apply_training`, and the buffers whose new values follow its outputs."""
    view = program.views.get(ByBatch) or program.views.add(ByBatch, _training(program))
    assert isinstance(view, _Training)
    return view.program, view.buffers


def _training(program: Program) -> _Training:
    plain = program.with_options(replace(program.options, mode=None))
    buffers = running_statistics(plain)
    options = replace(program.options, mode=ByBatch(tuple(buffers.values())))
    return _Training(program.with_options(options), tuple(buffers))
