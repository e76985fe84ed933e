"""Turns a graph's run-time checks into one output, the fault code, which tells which check failed first."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.dtypes import INT32
from onnx2jax.numerics.ranges import Ranges, find_ranges


def discharge_checks(graph: Graph) -> tuple[Graph, tuple[Node, ...]]:
    """Removes every Check. Returns the new graph, and the Check nodes that could not be proved to hold.

    If there are any, the graph has one more output, an int32 scalar. It is 0 if all hold, and otherwise
    1 + the index of the one that failed first.
    """
    if not any(map(core.holds_check, graph.nodes)):
        return graph, ()
    walk = _Walk([core.constant(0, INT32)])
    outputs = walk.run(find_ranges(graph), graph.inputs)
    return Graph(graph.inputs, (*outputs, *(walk.state if walk.checks else ()))), tuple(walk.checks)


def offending_value(graph: Graph, number: int) -> Graph:
    """A graph of the same inputs, whose one output is the element that gave the fault code `number`."""
    dtype = discharge_checks(graph)[1][number - 1].outputs[0].dtype
    walk = _Walk([core.constant(0, INT32), core.constant(0, dtype)], wanted=number)
    walk.run(find_ranges(graph), graph.inputs)
    return Graph(graph.inputs, (walk.state[1],))


def _is_unproved(node: Node, ranges: Ranges) -> bool:
    """True if the node is a Check that may fail, or has one in a body."""
    if isinstance(node.op, core.Check):
        return not ranges[node.inputs[1]].low and 0 not in node.inputs[1].shape
    return any(
        _is_unproved(inner, body) for body in ranges.bodies.get(node, ()) for inner in body.graph.nodes
    )


def _without_checks(graph: Graph) -> core.Rule:
    def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
        if isinstance(node.op, core.Composite) and core.holds_check(node):
            return core.replay(node.op.body, operands, _without_checks)
        return operands[0] if isinstance(node.op, core.Check) else None

    return rule


@dataclass
class _Walk:
    """Rebuilds a graph in the order in which it runs, and passes `state` from each check to the next."""

    state: list[Value]  # the fault code so far, then the offending element of check number `wanted`, if set
    wanted: int | None = None
    checks: list[Node] = field(default_factory=list)
    tested: ChainMap[Value, None] = field(default_factory=ChainMap)  # conditions tested here or further out
    _representatives: dict[Value, Value] = field(default_factory=dict)
    _by_expression: dict[Hashable, Sequence[Value]] = field(default_factory=dict)

    def run(self, ranges: Ranges, inputs: Sequence[Value]) -> list[Value]:
        if not self._representatives:
            self._representatives.update((x, x) for x in inputs)
        return core.replay(ranges.graph, inputs, lambda _: lambda node, xs: self._visit(node, xs, ranges))

    def _visit(self, node: Node, operands: Sequence[Value], ranges: Ranges) -> Sequence[Value]:
        op, bodies = node.op, ranges.bodies.get(node, [])
        if isinstance(op, core.Check):
            if _is_unproved(node, ranges):
                self._test(node, *operands)
            return operands[:1]
        if not bodies:
            return core.rebuild(node, operands, _without_checks)
        can_fail = _is_unproved(node, ranges)
        if isinstance(op, core.Composite):
            if core.holds_check(node):
                return self.run(bodies[0], operands)
        elif isinstance(op, core.Grad):
            if can_fail:
                self.run(bodies[0], operands)
        elif can_fail or (self.checks and node.varies and _may_not_end(node)):
            return self._thread(node, operands, bodies, len(self.state) if can_fail else 0)
        return core.rebuild(node, operands, _without_checks)

    def _test(self, node: Node, x: Value, ok: Value) -> None:
        if (condition := self._representative(ok)) in self.tested:
            return
        self.tested[condition] = None
        self.checks.append(node)
        code, *element = self.state
        is_first = core.equal(code, 0)
        if len(self.checks) == self.wanted:
            first = core.gather(core.flatten(x), [core.argmin(core.flatten(ok), 0)], in_range=True)
            element = [core.where(is_first, first, element[0])]
        self.state = [core.where(is_first & ~core.reduce_min(ok), len(self.checks), code), *element]

    def _representative(self, x: Value) -> Value:
        """The first value seen that is computed in the same way as `x`, so equal checks are tested once."""
        known = self._representatives
        for node in core.ancestors([x], known):
            first = self._by_expression.setdefault((node.op, *(known[y] for y in node.inputs)), node.outputs)
            known.update(zip(node.outputs, first, strict=True))
        return known[x]

    def _thread(
        self, node: Node, operands: Sequence[Value], bodies: Sequence[Ranges], extra: int
    ) -> Sequence[Value]:
        """Rebuilds a branch or a loop so that it also updates the first `extra` values of `state`."""
        op, before = node.op, self.state

        def run(body: Ranges, state: Sequence[Value], inputs: Sequence[Value]) -> list[Value]:
            self.state, self.tested = [*state, *before[len(state) :]], self.tested.new_child()
            outputs = self.run(body, inputs)
            self.tested = self.tested.parents
            return [*self.state[:extra], *outputs]

        def trip(*own: Value) -> list[Value]:
            return run(bodies[0], own[:extra], [*own[extra:], *operands[len(own) - extra :]])

        def stopping_trip(go: Value, *own: Value) -> list[Value]:
            results = trip(*own[:extra], go, *own[extra:])
            go = results.pop(extra)
            return [go & core.equal(results[0], 0) if extra else go, *results]

        if isinstance(op, core.Cond):
            if_true, if_false = bodies
            results = core.cond(
                operands[0],
                lambda: run(if_true, (), operands[1:]),
                lambda: run(if_false, (), operands[1:]),
                {*op.if_true.nodes, *op.if_false.nodes},
            )
        elif isinstance(op, core.Scan):
            state, xs = operands[: op.carries], operands[op.carries : op.carries + op.scanned]
            results = core.scan(trip, [*before[:extra], *state], xs, op.length, op.reverse, op.recompute)
        else:  # after a fault the values are junk, on which a While might never end
            start = [
                operands[0] & core.equal(before[0], 0),
                *before[:extra],
                *operands[1 : len(node.outputs)],
            ]
            go, *rest = core.while_loop(stopping_trip, start)
            results = (*rest[:extra], go, *rest[extra:])
        self.state = [*results[:extra], *before[extra:]]
        return results[extra:]


def _may_not_end(node: Node) -> bool:
    inner = (each for body in node.op.bodies.values() for each in body.all_nodes())
    return any(isinstance(each.op, core.While) for each in (node, *inner))
