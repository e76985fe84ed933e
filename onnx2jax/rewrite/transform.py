"""Rebuilds a graph node by node, through a rule. Every rewrite is such a rule."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.graph import origin

# From an old node and its new operands, its new results, or None to keep the op.
Rule: TypeAlias = Callable[[Node, Sequence[Value]], Value | Sequence[Value] | None]
# Gets each graph or body before its rule runs on it, to look at who uses what.
RuleMaker: TypeAlias = Callable[[Graph], Rule]


def apply_rule(graph: Graph, make_rule: RuleMaker) -> Graph:
    return Graph(graph.inputs, tuple(replay(graph, graph.inputs, make_rule)))


def keep_all(graph: Graph) -> Rule:
    return lambda node, operands: None


def replay(graph: Graph, inputs: Sequence[Value], make_rule: RuleMaker = keep_all) -> list[Value]:
    """The graph's outputs, built from other inputs."""
    rule = make_rule(graph)
    new = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes:
        operands = [new[x] for x in node.inputs]
        token = origin.set(node.origin)
        try:
            results = rule(node, operands)
            if results is None:
                results = rebuild(node, operands, make_rule)
        finally:
            origin.reset(token)
        new.update(zip(node.outputs, [results] if isinstance(results, Value) else results, strict=True))
    return [new[y] for y in graph.outputs]


def only_user(graph: Graph, value: Value) -> Node | None:
    """The node that uses `value`, if nothing else does."""
    users = graph.users.get(value, ())
    return users[0] if len(users) == 1 else None


def rebuild(node: Node, operands: Sequence[Value], make_rule: RuleMaker) -> Sequence[Value]:
    """The same op on new operands. Bodies go through the rule, and are traced anew to hoist work."""

    def body(graph: Graph, own: int) -> core.Body:
        outer = operands[len(operands) - len(graph.inputs) + own :]
        return lambda *parameters: replay(graph, [*parameters, *outer], make_rule)

    match node.op:
        case core.Cond(if_true, if_false):
            unchanged = {*if_true.nodes, *if_false.nodes}  # these too must run only if their branch is taken
            return core.cond(operands[0], body(if_true, 0), body(if_false, 0), unchanged)
        case core.While(graph):
            return core.while_loop(body(graph, len(graph.outputs)), operands[: len(graph.outputs)])
        case core.Scan(graph, length, carries, scanned, reverse, recompute):
            own = carries + scanned
            return core.scan(
                body(graph, own), operands[:carries], operands[carries:own], length, reverse, recompute
            )
        case core.Grad(graph, count):
            return core.grad(body(graph, count), operands[:count])
    if all(new is old for new, old in zip(operands, node.inputs, strict=True)):
        return node.outputs
    return core.apply_many(node.op, *operands)


def detached(graph: Graph) -> Graph:
    """With parameters for inputs, so that it holds on to nothing outside and no rule looks past them."""
    if all(isinstance(x.op, core.Parameter) for x in graph.inputs):
        return graph
    inputs = tuple(core.parameter(x.type) for x in graph.inputs)
    return Graph(inputs, tuple(replay(graph, inputs)))
