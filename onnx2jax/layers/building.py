"""Builds a graph again part by part, where a part may become a region or a loop."""

from collections.abc import Callable, Hashable, Sequence

from onnx2jax import core
from onnx2jax.core import Checkpoint, Graph, Node, Remat, Value
from onnx2jax.core.graph import origin, reapply
from onnx2jax.layers.order import is_weighted
from onnx2jax.layers.stacks import Column, Finder, Layer, Stack, static_size


def token(node: Node) -> Hashable:
    """What two nodes must share for one to run in the other's place."""
    return repr(node.op), *(x.type for x in node.inputs)


def stored_bytes(y: Value) -> int:
    """The memory that a value needs of its own during a call."""
    return static_size(y) * y.dtype.itemsize if y.node.varies and not isinstance(y.op, core.Broadcast) else 0


def _is_barrier(node: Node) -> bool:
    """Whether it is a barrier, or a branch that stands in for one: it is always taken, and does nothing."""
    if not isinstance(node.op, core.Cond) or len(node.inputs) != 2:
        return isinstance(node.op, core.Barrier)
    condition, taken = node.inputs[0], node.op.if_true
    is_true = isinstance(condition.op, core.Barrier) and condition.inputs[0].data
    return bool(is_true) and taken.outputs == taken.inputs


class Builder:
    """Takes each of the `steps` once, in an order that can run. Expressions of weights stay as they are."""

    def __init__(self, graph: Graph) -> None:
        self._stored: set[Value] = set()
        self.graph = core.apply_rule(graph, self._without_barriers)
        self._new, steps = {x: x for x in graph.inputs}, dict[Node, None]()
        for node in self.graph.nodes:  # the broadcast of a weight is too large to stack or to keep
            if (
                node.varies
                or isinstance(node.op, core.Broadcast)
                or any(x.node in steps for x in node.inputs)
            ):
                steps[node] = None
            else:
                self._new.update((y, y) for y in node.outputs)
        self.steps = list(steps)

    def _without_barriers(self, body: Graph) -> core.Rule:
        """Notes the barriers apart, since one that the last layer lacks must not set that layer apart."""

        def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value]:
            is_own = _is_barrier(node) and body.users[node.inputs[-1]] == [node]
            if is_own and node.varies and isinstance(operands[-1].op, core.Elementwise):
                self._stored.add(operands[-1])
                return operands[-1]
            return node.outputs if operands == node.inputs else reapply(node, operands)

        return rule

    def stacks(self, weighs: Callable[[Node], bool] = is_weighted) -> list[Stack]:
        return Finder(self.graph, self.steps, token, weighs).stacks()

    def result(self) -> Graph:
        return Graph(self.graph.inputs, tuple(self._new[y] for y in self.graph.outputs))

    def _copied(self, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        before = origin.set(node.origin)
        results = core.apply_many(node.op, *operands)
        results = (core.stored(*results),) if node.outputs[0] in self._stored else results
        origin.reset(before)
        return results

    def add(self, nodes: Layer, region: Callable[[Graph], core.Region] | None = None) -> None:
        """Adds nodes, as one region if that is given."""
        inside, new = set(nodes), self._new
        made = {x: new[x] for node in nodes for x in node.inputs if x.node not in inside}
        given = {x: core.parameter(x.type) for x, y in made.items() if region and stored_bytes(y)}
        made |= given
        for node in nodes:
            made.update(zip(node.outputs, self._copied(node, [made[x] for x in node.inputs]), strict=True))
        outputs = (y for node in nodes for y in node.outputs)
        results = {y: made[y] for y in outputs if not inside.issuperset(self.graph.users.get(y, ()))}
        # A broadcast is made outside, or it would be stored.
        sources = (x.inputs[0] if isinstance(x.op, core.Broadcast) else x for x in results.values())
        ends = [x for x in dict.fromkeys(sources) if x.node.varies]
        if region and given and ends:
            body = core.close_body(list(given.values()), ends)
            found = core.apply_many(region(body), *map(new.__getitem__, given), *body.inputs[len(given) :])
            outside = dict(zip(ends, found, strict=True))
            for y, x in results.items():
                is_spread = isinstance(x.op, core.Broadcast) and x.node.varies
                results[y] = (
                    self._copied(x.node, [outside[x.inputs[0]]])[0] if is_spread else outside.get(x, x)
                )
        new |= results

    def add_loop(self, stack: Stack, remat: Remat | None = None) -> None:
        """Adds a loop over equal layers. Their weights are stacked, as an expression of weights."""
        (carried, _, own), results, new = stack.operands, stack.results(self.graph), self._new

        def layer(*given: Value) -> Sequence[Value]:
            inputs = [core.parameter(x.type) for x in given] if remat else given
            made: dict[Column, Value] = dict(zip((*carried, *own), inputs, strict=True))
            for place, node in enumerate(stack.layers[0]):
                operands = [made[x] if x in made else new[x[0]] for x in stack.reads(place)]
                made.update(zip(stack.makes(place), self._copied(node, operands), strict=True))
            ends = [made[y] for y in (*carried.values(), *results)]
            if remat is None:
                return ends
            body = core.close_body(inputs, ends)
            return core.apply_many(
                Checkpoint(body, remat, is_fenced=False), *given, *body.inputs[len(given) :]
            )

        stacked = [core.apply(core.StackLayers(), *(new[x] for x in column)) for column in own]
        ends = core.scan(layer, [new[x[0]] for x in carried], stacked, len(stack.layers))
        for column, parts in zip(results, ends[len(carried) :], strict=True):
            new.update(zip(column, core.unstack(parts), strict=True))
        new.update((column[-1], y) for column, y in zip(carried.values(), ends, strict=False))
