"""Finds the buffers that hold BatchNormalization's running statistics."""

from collections.abc import Mapping

from onnx2jax.core import InputError, UnsupportedError
from onnx2jax.reader import OnnxNode
from onnx2jax.runtime.program import Program

NORM = "BatchNormalization"
_Makers = Mapping[str, OnnxNode]


def before(tensor: str, makers: _Makers, *operators: str) -> str:
    """The tensor at the start of a chain of these operators."""
    while tensor in makers and makers[tensor].operator in operators:
        tensor = makers[tensor].inputs[0]
    return tensor


def uncast(tensor: str, makers: _Makers) -> str:
    return before(tensor, makers, "Cast")


def is_statistic(node: OnnxNode, position: int) -> bool:
    return node.operator == NORM and position in (3, 4)


def running_statistics(program: Program) -> dict[str, str]:
    """Maps each buffer that training updates to its tensor. Refuses a statistic that cannot be updated."""
    graph, weights = program.graph, program.model.weights
    makers = {y: node for node in graph.nodes for y in node.outputs}

    def weight_of(tensor: str) -> str | None:
        return weights.get(before(tensor, makers, "Cast", "Identity"))

    for holder in graph.nodes:
        for node in (x for body in holder.subgraphs for x in body.all_nodes() if x.operator == NORM):
            raise UnsupportedError(
                f"{node} lies inside {holder}, from where its new statistics cannot be returned. "
                "Use apply, after load(..., training=True) if it should normalise by the batch"
            )
    found: dict[str, str] = {}
    for node in (x for x in graph.nodes if x.operator == NORM):
        for tensor in (uncast(x, makers) for x in node.inputs[3:]):
            if (weight := weight_of(tensor)) in program.roles.params:
                raise InputError(
                    f'{node}: its running statistic "{weight}" is a param, so training cannot update it. '
                    "Leave it out of trainable="
                )
            if weight is not None and weight in program.types:
                found.setdefault(weight, tensor)
            elif tensor not in program.accepted:
                program.warn_once(f'{node}: "{tensor}" is not a buffer, so training does not update it')
    for node in (x for x in graph.nodes if x.operator not in ("Cast", "Identity", "Shape", "Size")):
        for i, tensor in enumerate(node.needs):
            weight = weight_of(tensor)
            if weight in found and not (is_statistic(node, i) and uncast(tensor, makers) == found[weight]):
                raise InputError(
                    f'the running statistic "{weight}" is also input {i} of {node}, as when an exporter '
                    "merges equal tensors. Load the model with training=False, which gives each layer its own"
                )
    return found
