"""Replaces parts of a graph with kernels. Each kind of kernel takes a pass, and XLA gets all that is left."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.kernels.ops import Kernel, Processor
from onnx2jax.rewrite.kernels.batches import split_batches
from onnx2jax.rewrite.kernels.copies import MOVES, copies_slowly, fuse_copies
from onnx2jax.rewrite.kernels.fusing import Fusion, fuse_attention, fuse_products, fuse_rows, fuse_small_rows
from onnx2jax.rewrite.kernels.integers import narrow_operands
from onnx2jax.rewrite.kernels.joined import convolve_parts
from onnx2jax.rewrite.kernels.operands import Operands
from onnx2jax.rewrite.kernels.products import narrow_transposed
from onnx2jax.rewrite.kernels.recurrences import whole_recurrences
from onnx2jax.rewrite.kernels.regions import is_in_place
from onnx2jax.rewrite.kernels.tied import look_up_in_panels
from onnx2jax.rewrite.rules import Note, apply_rewrite
from onnx2jax.rewrite.target import Target

_Finder: TypeAlias = Callable[[Graph, Node, set[Node]], Fusion | None]
_REST = MOVES | core.Concat | core.Pad | core.Elementwise | core.Reduce | core.Softmax
_MAX_REST = 32  # nodes; XLA merges many into fewer loops than they would take kernels


def _apply(graph: Graph, find: _Finder, processor: Processor, notes: list[Note] | None) -> Graph:
    """Offers each node to `find`, the last first, as the end of a kernel."""

    def make_rule(body: Graph) -> core.Rule:
        fusions, taken, new = dict[Node, Fusion](), set[Node](), dict[Value, Value]()
        for node in reversed(body.nodes):
            if node.varies and node not in taken and (fusion := find(body, node, taken)):
                fusions[node] = fusion
                taken |= fusion.region.nodes

        def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
            new.update(zip(node.inputs, operands, strict=True))
            if node not in fusions:
                return None
            result = fusions[node].build(Operands(processor), new)
            if notes is not None:
                notes.append(Note(find.__name__, fusions[node].subject, node.origin, None))
            return result

        return rule

    return core.apply_rule(graph, make_rule)


def make_kernels(graph: Graph, target: Target, notes: list[Note] | None = None) -> Graph:
    assert target.kernels
    graph = split_batches(graph)
    for rewrite in (narrow_transposed, convolve_parts, narrow_operands, whole_recurrences):
        graph = apply_rewrite(graph, rewrite, target, notes)
    for find in (fuse_attention, fuse_products, fuse_rows):
        graph = _apply(graph, find, target.kernels, notes)
    return _with_the_rest(apply_rewrite(graph, look_up_in_panels, target, notes), target.kernels, notes)


def _with_the_rest(graph: Graph, processor: Processor, notes: list[Note] | None) -> Graph:
    """Gives kernels the last few nodes too, if that leaves XLA no loop to compile.

    Its own code generator then never starts, which saves 15 to 30 MB and a part of the first call's time.
    """
    rest = _left_to_xla(graph) if graph.nodes_of(Kernel) else []
    if not (0 < len(rest) <= _MAX_REST and all(isinstance(x.op, _REST) for x in rest)):
        return graph
    whole, made = graph, list[Note]()
    for find in (fuse_small_rows, fuse_copies):
        whole = _apply(whole, find, processor, made)
    if _left_to_xla(whole) or copies_slowly(whole):
        return graph
    if notes is not None:
        notes += made
    return whole


def _left_to_xla(graph: Graph) -> list[Node]:
    nodes = (node for node in graph.nodes if node.varies and node.inputs)
    return [node for node in nodes if not (isinstance(node.op, Kernel) or is_in_place(node))]
