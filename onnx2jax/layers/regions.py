"""Rebuilds a graph by its layers, as checkpoints and loops, to train in little memory and compile quickly."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from onnx2jax import core
from onnx2jax.core import Checkpoint, Graph, Node, Remat, Value
from onnx2jax.layers.building import Builder, stored_bytes, token
from onnx2jax.layers.stacks import Layer, Stack, live_sums, static_size

_MANY_LAYERS = 128
_SMALL_LAYER = 2**18  # elements of weights, which each trip of a loop copies
_SMOOTH = ("add", "sub", "mul", "div", "approximate_div", "erf", "tanh", "logistic")


def with_checkpoints(graph: Graph, remat: Remat) -> Graph:
    """The same results, but derivatives keep only what passes between layers, and compute the rest again."""
    builder = Builder(graph)
    total = sum(map(_bytes_made, builder.steps))
    for stack in builder.stacks():
        if stack.layers[1:]:
            builder.add_loop(stack, remat)
            continue
        for piece in _pieces(builder.graph, stack.nodes, total):
            builder.add(piece, lambda body: Checkpoint(body, remat, is_fenced=True))
    return builder.result()


def _bytes_made(node: Node) -> int:
    return sum(map(stored_bytes, node.outputs))


def _pieces(graph: Graph, nodes: Layer, total: int) -> Iterator[Layer]:
    """Cuts nodes that do not repeat at their narrow places.

    A cut is kept for the whole pass, and a piece only during its own. Their sum is least where a piece is
    about the geometric mean of a cut and the whole graph.
    """
    sizes, widths = (
        np.cumsum([0, *map(_bytes_made, nodes)], dtype=float),
        live_sums(nodes, graph, stored_bytes),
    )
    pending = [(0, len(nodes))]
    while pending:
        start, end = pending.pop()
        size = sizes[end] - sizes[start]
        low, high = np.searchsorted(sizes, sizes[start] + size * np.array([0.25, 0.75]))
        places = range(max(low, start + 1), min(high + 1, end))
        cut = min(places, key=widths.__getitem__, default=None)
        if cut is None or size**2 <= float(total) * widths[cut]:
            yield nodes[start:end]
        else:
            pending += [(cut, end), (start, cut)]


def with_loops(graph: Graph) -> Graph:
    """The same results, with a loop for each stack of very many small layers.

    XLA's time to compile grows faster than a program does, and such a loop adds little to the time of a call.
    """

    def has_weight(node: Node) -> bool:
        return node.varies and not all(x.node.varies for x in node.inputs)

    def pays(stack: Stack) -> bool:
        is_long = len(stack.layers) >= _MANY_LAYERS
        return is_long and sum(static_size(x[0]) for x in stack.operands.own) <= _SMALL_LAYER

    if max(Counter(map(token, filter(has_weight, graph.nodes))).values(), default=0) < _MANY_LAYERS:
        return graph
    builder = Builder(graph)
    if not any(map(pays, stacks := builder.stacks(has_weight))):
        return graph
    for stack in stacks:
        if pays(stack):
            builder.add_loop(stack)
        else:
            builder.add(stack.nodes)
    return builder.result()


def with_half_residuals(graph: Graph) -> Graph:
    """The same results, but derivatives keep 16 bits of each large value, apart from those inside loops."""
    builder = Builder(core.apply_rule(graph, _checkpoint_activations))
    for is_loop, nodes in groupby(builder.steps, _keeps_its_precision):
        builder.add(list(nodes), None if is_loop else core.HalfResiduals)
    return builder.result()


def _keeps_its_precision(node: Node) -> bool:
    """Whether it is a loop or a branch, other than attention by blocks, which keeps only its operands."""
    op = node.op
    return bool(op.bodies) and not (
        isinstance(op, Checkpoint) or (isinstance(op, core.Scan) and op.recompute)
    )


def _checkpoint_activations(graph: Graph) -> core.Rule:
    """Makes a checkpoint of each smooth function of one tensor, such as GELU, to keep only that tensor."""
    sources: dict[Value, Value] = {}  # the tensor that each is a function of

    def is_constant(x: Value) -> bool:
        return (x.inputs[0] if isinstance(x.op, core.Broadcast) else x).data is not None

    def rule(node: Node, operands: Sequence[Value]) -> Sequence[Value] | None:
        if not isinstance(node.op, core.Unary | core.Binary) or node.op.name not in _SMOOTH:
            return None
        found = {sources.get(x, x) for x in operands if not is_constant(x)}
        if len(found) != 1 or not node.varies:
            return None
        (x,), y = found, core.apply(node.op, *operands)
        sources[y] = x
        if len(varying := [z for z in operands if z.node.varies]) < 2 or varying[0] is varying[1]:
            return [y]
        given = core.parameter(x.type)  # it is the gate's product with its input
        body = Graph((given,), tuple(core.replay(Graph((x,), (y,)), [given])))
        return core.apply_many(Checkpoint(body, Remat(), is_fenced=False), x)

    return rule
