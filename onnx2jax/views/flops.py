"""The arithmetic in a model's matrix products and convolutions, where a multiply-add counts as two."""

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import Node, Size
from onnx2jax.runtime.program import Program


@dataclass(frozen=True)
class Flops:
    count: int
    is_complete: bool  # or else part of the work depends on the inputs' values, and is left out


def count_flops(program: Program) -> Flops:
    """Counts the arithmetic in the graph before any rewrite. The program's input shapes must be fixed."""
    items = program.expand_symbolic().items
    made = [items.get(name) for node in program.graph.nodes for name in node.outputs if name]
    values = [value for item in made for value in core.tensors_in(item)]
    is_open = None in made or any(isinstance(x.op, core.Parameter) and not x.op.name for x in values)
    flops = _total(core.ancestors(values))
    return Flops(flops.count, flops.is_complete and not is_open)


def flops_by_node(graph: core.Graph, timed: Container[str], *, grad: bool) -> Counter[str]:
    """The arithmetic of each ONNX node. That of one which is not `timed` goes to the node it was fused into.

    With `grad`, a product counts once more for each operand that depends on a param.
    """
    trained, owners, flops = set[Node](), dict[Node | None, str](), Counter[str]()
    for node in graph.nodes if grad else ():
        if (isinstance(node.op, core.Weight) and node.op.is_param) or any(
            x.node in trained for x in node.inputs
        ):
            trained.add(node)
    for node in reversed(graph.nodes):
        users = (owners.get(user, "") for y in node.outputs for user in graph.users.get(y, ()))
        owners[node] = node.origin if node.origin in timed else next(filter(None, users), "")
        passes = 1 + min(sum(x.node in trained for x in node.inputs), 2)
        flops[owners[node]] += passes * _of_node(node).count * node.varies
    return flops


def _total(nodes: Iterable[Node]) -> Flops:
    parts = [_of_node(node) for node in nodes]
    return Flops(sum(part.count for part in parts), all(part.is_complete for part in parts))


def _of_node(node: Node) -> Flops:
    match node.op:
        case core.Dot(contract):
            return _times(node.outputs[0].size * core.product(node.inputs[0].shape[i] for i in contract[0]))
        case core.Conv():
            return _times(node.outputs[0].size * core.product(node.inputs[1].shape[:-1]))
        case core.ConvTranspose():
            x, kernel = node.inputs
            return _times(core.product(x.shape[:-1]) * kernel.size)
        case core.Composite(_, body):
            return _total(body.nodes)
        case core.Scan(body, length):
            return _times(length, _total(body.nodes))
        case core.Cond(if_true, if_false):
            a, b = _total(if_true.nodes), _total(if_false.nodes)
            return Flops(min(a.count, b.count), a == b and a.is_complete)
        case core.While(body) | core.Grad(body):
            return Flops(0, _total(body.nodes) == Flops(0, True))
    return Flops(0, True)


_MULTIPLY_ADD = Flops(2, True)


def _times(repeats: Size, each: Flops = _MULTIPLY_ADD) -> Flops:
    return Flops(repeats * each.count, each.is_complete) if isinstance(repeats, int) else Flops(0, False)
