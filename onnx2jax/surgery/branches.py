"""Opens an If whose condition is known at load, so that the tensors of the branch that runs can be named."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnx2jax import core
from onnx2jax.reader import Declared, OnnxGraph, OnnxModel, OnnxNode, pruned
from onnx2jax.reader.building import all_tensors, node_beside, with_nodes_replaced
from onnx2jax.runtime.program import Program
from onnx2jax.surgery.patterns import matches


@dataclass(frozen=True)
class TakeBranch:
    """Puts the nodes of one branch in the place of the If with that number."""

    number: int
    branch: str

    def __call__(self, model: OnnxModel) -> OnnxModel:
        return replace(model, graph=with_nodes_replaced(model.graph, self._nodes))

    def _nodes(self, node: OnnxNode) -> Iterator[OnnxNode]:
        if node.number != self.number or not isinstance(body := node.attributes.get(self.branch), OnnxGraph):
            yield node
            return
        yield from body.nodes
        for inner, outer in zip(body.outputs, node.outputs, strict=False):
            if outer:
                yield node_beside(node, "Identity", node.opset, [inner.name], outer)


def opened(program: Program, reads: Sequence[str], changes: Sequence[str]) -> Program:
    """Opens the branches that hold a tensor to be read or to be replaced, as these patterns name them."""
    while change := next(_branches(program, reads, changes), None):
        program = program.changed(change, program.options, program.roles, {})
    return program


def _branches(program: Program, reads: Sequence[str], changes: Sequence[str]) -> Iterator[TakeBranch]:
    graph, weights, items = program.graph, program.model.weights, None
    for node in (x for x in graph.nodes if x.operator == "If" and ("", "If") not in program.operators):
        inside = {name for body in node.subgraphs for name in all_tensors(body)} - {*node.needs}
        if not any(matches(pattern, inside) for pattern in (*reads, *changes)):
            continue
        sources = {*pruned(replace(graph, outputs=(Declared(node.inputs[0]),))).last_use}
        sources |= {weights[name] for name in sources if name in weights}
        if any(matches(pattern, sources) for pattern in changes):  # the condition may then come out otherwise
            continue
        items = items or program.expand_symbolic().items
        condition = items.get(node.inputs[0])
        if (
            isinstance(condition, core.Value)
            and condition.data is not None
            and not core.holds_dims(condition)
        ):
            yield TakeBranch(node.number, "then_branch" if condition.data.all() else "else_branch")
