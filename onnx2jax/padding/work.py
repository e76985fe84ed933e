"""A rough measure of a symbolic graph's work at given bounds, to judge what padding would cost."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod

from onnx2jax import core
from onnx2jax.core import Node, Shape, Value
from onnx2jax.padding.bounds import Bounds

# Costs, in units of one element that is read or written.
_MULTIPLY_ADD = 1 / 16
_ORDERED_ELEMENT = 32  # an element of a sort, a cumulative op or an FFT; a scatter's costs an eighth
_WHILE_TRIPS = 32


class Work:
    """An estimate of the work of running `nodes`, and of padding or cropping the tensors in `ends`."""

    def __init__(self, nodes: Iterable[Node], ends: Iterable[Value] = ()) -> None:
        self._terms: dict[Shape, float] = defaultdict(float)  # the cost of each element of such a shape
        self._add(nodes, (), 1)
        for x in ends:
            self._terms[x.shape] += 1

    def at(self, bounds: Bounds) -> float:
        return sum(
            cost * prod(max(bounds.range(n)[1], 0) for n in sizes) for sizes, cost in self._terms.items()
        )

    def _add(self, nodes: Iterable[Node], trips: Shape, share: float) -> None:
        for node in nodes:
            sizes, cost = _cost(node)
            self._terms[*trips, *sizes] += cost * share
            for body in node.op.bodies.values():
                repeats = (node.op.length,) if isinstance(node.op, core.Scan) else ()
                self._add(
                    body.nodes,
                    (*trips, *repeats),
                    share * (_WHILE_TRIPS if isinstance(node.op, core.While) else 1),
                )


def _cost(node: Node) -> tuple[Shape, float]:
    shape = node.outputs[0].shape
    match node.op:
        case core.Dot(contract):
            return (*shape, *(node.inputs[0].shape[i] for i in contract[0])), _MULTIPLY_ADD
        case core.Conv():
            return (*shape, *node.inputs[1].shape[:-1]), _MULTIPLY_ADD
        case core.ConvTranspose():
            return (*node.inputs[0].shape[:-1], *node.inputs[1].shape), _MULTIPLY_ADD
        case core.Sort() | core.Cumulative() | core.Fft():
            return shape, _ORDERED_ELEMENT
        case core.Scatter():
            return node.inputs[1].shape, _ORDERED_ELEMENT / 8
        case core.Reduce() | core.ArgReduce() | core.TopK():
            return node.inputs[0].shape, 1
        case core.Elementwise() | core.Reshape() | core.Composite():  # XLA fuses several into one pass
            return shape, 1 / 4
        case core.Broadcast():
            return shape, 1 / 16
    return shape, 1
