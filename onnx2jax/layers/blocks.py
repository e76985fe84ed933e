"""Cuts the parts of a graph that do not repeat into blocks."""

from itertools import pairwise

from onnx2jax.core import Graph
from onnx2jax.layers.stacks import Layer, live_sums


def between_narrow_places(graph: Graph, nodes: Layer) -> list[Layer]:
    """Cuts wherever the fewest values cross, which is before and after a residual block, and never in it."""
    counts, places = live_sums(nodes, graph, lambda _: 1), {node: i for i, node in enumerate(nodes)}
    for x in (x for x in nodes[0].inputs if x.node.varies):
        counts[: max(places.get(user, 0) for user in graph.users[x] if user) + 1] += 1
    least = max(counts[1:].min(initial=len(nodes)), 1)

    def is_cut(i: int) -> bool:  # an activation stays with what is before it
        is_last_step = len(set(nodes[i].inputs)) == 1 and len(graph.users[nodes[i].inputs[0]]) == 1
        return bool(counts[i] <= least) and not is_last_step

    cuts = [0, *filter(is_cut, range(1, len(nodes))), len(nodes)]
    return [nodes[start:end] for start, end in pairwise(cuts)]
