"""Builds a graph again node by node, through a rule that may replace any of them.

Every pass over the core graph is such a rule. It is applied inside loops and branches too.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

from onnx2jax.core.composites import Composite
from onnx2jax.core.control import Body, Cond, Grad, Scan, While, cond, grad, scan, while_loop
from onnx2jax.core.graph import Graph, Node, Op, Parameter, Value, origin, reapply
from onnx2jax.core.runtime_checks import holds_check
from onnx2jax.core.sources import parameter

# Takes an old node and its new operands. It returns the node's new results, or None to keep the op.
Rule: TypeAlias = Callable[[Node, Sequence[Value]], Value | Sequence[Value] | None]
# Makes the rule for one graph or body, and so can first look at how that graph uses its values.
RuleMaker: TypeAlias = Callable[[Graph], Rule]

WITH_BODIES = (Cond, While, Scan, Grad)


def apply_rule(graph: Graph, make_rule: RuleMaker) -> Graph:
    """The graph rebuilt through a rule. If nothing changes it is the same object, with its cached facts."""
    outputs = tuple(replay(graph, graph.inputs, make_rule))
    return graph if outputs == graph.outputs else Graph(graph.inputs, outputs)


def keep_all(graph: Graph) -> Rule:
    return lambda node, operands: None


def replay(graph: Graph, inputs: Sequence[Value], make_rule: RuleMaker = keep_all) -> list[Value]:
    """Builds the graph's nodes again on other `inputs`, through a rule, and returns the new outputs."""
    rule = make_rule(graph)
    new = dict(zip(graph.inputs, inputs, strict=True))
    token = origin.set("")
    try:
        for node in graph.nodes:
            origin.set(node.origin)
            operands = tuple(map(new.get, node.inputs, node.inputs))
            if (results := rule(node, operands)) is None:
                results = rebuild(node, operands, make_rule)
            if results is node.outputs:
                continue
            if len(node.outputs) == 1:  # the usual case, for which `zip` would be slow
                (new[node.outputs[0]],) = [results] if isinstance(results, Value) else results
            else:
                new.update(zip(node.outputs, cast("Sequence[Value]", results), strict=True))
    finally:
        origin.reset(token)
    return [new.get(y, y) for y in graph.outputs]


def rebuild(node: Node, operands: Sequence[Value], make_rule: RuleMaker) -> Sequence[Value]:
    """Applies the node's op to new operands.

    Bodies go through the rule, and are traced anew so that work which need not be inside them moves out.

    A check is always made anew, since an older node would count as lying outside the body being traced.
    """
    if not (node.op.body_names and isinstance(node.op, WITH_BODIES)):
        is_same = tuple(operands) == node.inputs and not holds_check(node)
        return node.outputs if is_same else reapply(node, operands)
    return _with_new_bodies(node, operands, make_rule)


def _with_new_bodies(node: Node, operands: Sequence[Value], make_rule: RuleMaker) -> Sequence[Value]:
    def body(graph: Graph, own: int) -> Body:
        outer = operands[len(operands) - len(graph.inputs) + own :]
        return lambda *parameters: replay(graph, [*parameters, *outer], make_rule)

    match node.op:
        case Cond(if_true, if_false):
            unchanged = {*if_true.nodes, *if_false.nodes}  # nodes that are kept must stay in their branch
            results = cond(operands[0], body(if_true, 0), body(if_false, 0), unchanged)
            return node.outputs if results and _is_same_branch(results[0].node, node) else results
        case While(graph):
            return while_loop(body(graph, len(graph.outputs)), operands[: len(graph.outputs)])
        case Scan(graph, length, carries, scanned, reverse, recompute):
            own = carries + scanned
            return scan(
                body(graph, own), operands[:carries], operands[carries:own], length, reverse, recompute
            )
    assert isinstance(node.op, Grad)
    return grad(body(node.op.body, node.op.count), operands[: node.op.count])


def _is_same_branch(new: Node, old: Node) -> bool:
    """True if a rule left a Cond as it was. Keeping the old node spares rebuilding all that follows it."""
    sides = zip(new.op.bodies.values(), old.op.bodies.values(), strict=True)
    return new.inputs == old.inputs and all(a.outputs == b.outputs for a, b in sides)


def inline(
    composite: Composite,
    operands: Sequence[Value],
    change: Callable[[Op, Sequence[Value]], Value | None] = lambda op, operands: None,
) -> Value:
    """Builds the composite's body on `operands`. `change` may give another result for any op in it.

    All its nodes are new, so that inside a branch they stay in that branch.
    """

    def rule(node: Node, inner: Sequence[Value]) -> Value | Sequence[Value]:
        if isinstance(node.op, Composite):
            return inline(node.op, inner, change)
        changed = change(node.op, inner)
        return reapply(node, inner) if changed is None else changed

    return replay(composite.body, operands, lambda _: rule)[0]


def detached(graph: Graph) -> Graph:
    """The graph with a Parameter for each input.

    It then keeps no outer node alive, and no rule can look past its inputs.
    """
    if all(isinstance(x.op, Parameter) for x in graph.inputs):
        return graph
    inputs = tuple(parameter(x.type) for x in graph.inputs)
    return Graph(inputs, tuple(replay(graph, inputs)))
