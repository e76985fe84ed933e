"""Puts a graph's nodes in an order that its structure alone decides, so that equal layers read the same."""

from collections.abc import Callable, Collection, Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value

PRODUCTS = core.Dot | core.PackedDot | core.Conv | core.ConvTranspose


def is_weighted(node: Node) -> bool:
    """Whether it multiplies by a weight matrix or a kernel."""
    if isinstance(node.op, core.Dot) and all(node.inputs[0].shape[i] == 1 for i in node.op.contract[0]):
        return False  # such as positions times frequencies
    return isinstance(node.op, PRODUCTS) and not all(x.node.varies for x in node.inputs)


class Order:
    """The `steps` of a graph, depth first and with the deepest operand first.

    A side branch then comes just before its first use. One that many layers share, such as a mask, would
    lie inside the first of them, so it is moved to the front.
    """

    def __init__(self, graph: Graph, steps: Sequence[Node], weighs: Callable[[Node], bool]) -> None:
        self._graph, self._steps, self._weighs = graph, steps, weighs
        depths = self._depths(())

        def is_shared(y: Value) -> bool:
            return len({depths[user][0] for user in graph.users.get(y, ()) if user in depths}) > 1

        self._early = [y for node in steps if not depths[node][0] for y in node.outputs if is_shared(y)]

    def nodes(self, shared: Collection[Value] = ()) -> list[Node]:
        """The steps in order. What leads to the `shared` values comes first."""
        first = dict.fromkeys((*self._early, *shared))
        depths, order, seen = self._depths(first), list[Node](), set[Node]()

        def deepest_last(values: Sequence[Value]) -> list[Node]:
            return sorted((x.node for x in reversed(values) if x.node in depths), key=depths.__getitem__)

        roots = [*deepest_last(self._graph.outputs), *(x.node for x in reversed(first) if x.node in depths)]
        pending = [(node, False) for node in roots]
        while pending:
            node, is_ready = pending.pop()
            if is_ready:
                order.append(node)
            elif node not in seen:
                seen.add(node)
                pending += [(node, True), *((x, False) for x in deepest_last(node.inputs))]
        return order

    def _depths(self, starts: Collection[Value]) -> dict[Node, tuple[int, int]]:
        """The products, and then the nodes, on the longest way to each step from an input or the `starts`."""
        depths: dict[Node, tuple[int, int]] = {}
        for node in self._steps:
            before = (depths[x.node] for x in node.inputs if x.node in depths and x not in starts)
            products, length = max(before, default=(0, 0))
            depths[node] = products + self._weighs(node), length + 1
        return depths
