"""Cuts the parts of a graph that do not repeat into blocks."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from onnx2jax.core import Graph, Node
from onnx2jax.layers.order import is_weighted
from onnx2jax.layers.stacks import Layer, Stack, live_sums, static_size

_SMALL = 16  # nodes
_MAX_BLOCKS, _MAX_CUTS = 24, 256


def between_narrow_places(graph: Graph, nodes: Layer, *, must_cut: bool = False) -> list[Layer]:
    """Cuts wherever just one value crosses, which is before and after a residual block, and never in it.

    With `must_cut`, it cuts wherever the fewest values cross.
    """
    counts, places = live_sums(nodes, graph, lambda _: 1), {node: i for i, node in enumerate(nodes)}
    for x in (x for x in nodes[0].inputs if x.node.varies):
        counts[: max(places.get(user, 0) for user in graph.users[x] if user) + 1] += 1

    starts = []  # at a node of the file, but an activation stays with what is before it
    for _, (first, *rest) in groupby(nodes, lambda node: node.origin or node):
        own = {first, *rest}
        read = {x for node in own for x in node.inputs if x.node not in own and x.data is None}
        if places[first] and (len(read) != 1 or not own.issuperset(graph.users[read.pop()])):
            starts.append(places[first])
    least = max(min((counts[i] for i in starts), default=1), 1) if must_cut else 1
    cuts = [0, *(i for i in starts if counts[i] <= least), len(nodes)]
    return [nodes[start:end] for start, end in pairwise(cuts)]


def in_blocks(graph: Graph, stacks: Sequence[Stack]) -> list[Stack]:
    """Cuts what does not repeat into a few blocks, which a person can take in at a glance."""
    rest = sum(len(x.nodes) for x in stacks if not x.layers[1:])
    limit, least = max(rest // 4, 2 * _SMALL), 0

    def divided(nodes: Layer) -> list[Layer]:
        done, pending = list[Layer](), between_narrow_places(graph, nodes)[::-1]
        while pending:
            piece = pending.pop()
            parts = (
                between_narrow_places(graph, piece, must_cut=True)
                if len(piece) > limit and len(done) < _MAX_CUTS
                else []
            )
            pending += parts[::-1] if parts[1:] else []
            done += [] if parts[1:] else [piece]
        return done

    pieces = {x: divided(x.nodes) for x in stacks if not x.layers[1:]}
    while True:
        blocks = {stack: _joined(graph, own, least) for stack, own in pieces.items()}
        if sum(map(len, blocks.values())) <= max(_MAX_BLOCKS, len(blocks)):
            return [y for x in stacks for y in ([Stack([own]) for own in blocks[x]] if x in blocks else [x])]
        least = max(2 * least, _SMALL)


def _joined(graph: Graph, pieces: Sequence[Layer], least: int) -> list[Layer]:
    """Joins a piece to the one before it if that is too small, or if the two are steps of one stage."""
    blocks: list[list[Node]] = []
    products = 0  # in the last block
    for piece in pieces:
        inside, own = set(piece), sum(map(is_weighted, piece))
        end = blocks[-1][-1].outputs[0] if blocks else None
        is_only_reader = end is not None and inside.issuperset(graph.users.get(end, ()))
        is_step = own < 2 and end is not None and static_size(end) == static_size(piece[-1].outputs[0])
        if blocks and (len(blocks[-1]) < least or (is_only_reader and (is_step or not own or not products))):
            blocks[-1] += piece
            products += own
        else:
            blocks.append(list(piece))
            products = own
    return list(blocks)
