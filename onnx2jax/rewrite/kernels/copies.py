"""Turns a Concat, a Pad or another move of elements into a kernel that copies them."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.kernels.formulas import TYPES
from onnx2jax.core.kernels.ops import Copy, Piece
from onnx2jax.core.kernels.views import RESULT, Run, View, merged
from onnx2jax.rewrite.kernels.fusing import Fusion
from onnx2jax.rewrite.kernels.operands import Operands
from onnx2jax.rewrite.kernels.regions import Region, is_in_place, is_sized
from onnx2jax.rewrite.kernels.strides import Strided, readings, shorter_rows

MOVES = core.Transpose | core.Slice | core.Broadcast | core.Reshape
_MAX_PARTS = 16  # each has a loop of its own in the code
_MAX_SINGLE, _MAX_TURNED = 2**16, 2**20  # the elements that move one at a time, or in squares


def fuse_copies(graph: Graph, root: Node, taken: set[Node]) -> Fusion | None:
    """Takes a move, and those before it through which it can read."""
    if not _is_copy(root):
        return None
    (y,) = root.outputs

    def build(operands: Operands, new: Mapping[Value, Value]) -> Value:
        parts = _parts(root, [new[x] for x in root.inputs])
        pieces = tuple(_piece(operands, x, starts, core.static(y.shape)) for x, starts in parts)
        return operands.apply(Copy(operands.processor, (y.type,), 1, pieces))[0]

    region = Region.grown(graph, root, lambda node: node is root or isinstance(node.op, MOVES), taken)
    return Fusion(region, type(root.op).__name__, build)


def copies_slowly(graph: Graph) -> bool:
    """Whether a copy in the graph reorders so many elements that XLA may do it faster."""
    pieces = (piece for node in graph.nodes if isinstance(node.op, Copy) for piece in node.op.pieces)
    return any(
        x.rows * x.columns > (_MAX_TURNED if x.is_turned else _MAX_SINGLE)
        for x in pieces
        if not x.is_straight
    )


def _is_copy(node: Node) -> bool:
    if not (node.inputs and is_sized(node) and node.outputs[0].dtype in TYPES):
        return False
    match node.op:
        case core.Pad(pads):
            return core.is_static(amounts := sum(pads, ())) and min(amounts, default=0) >= 0
        case core.Concat():
            return len(node.inputs) <= _MAX_PARTS
    return isinstance(node.op, MOVES) and not is_in_place(node)


def _parts(node: Node, operands: Sequence[Value]) -> Iterator[tuple[Value, Sequence[int]]]:
    """The boxes that fill the node's result, each with the position of its first element."""
    shape = core.static(node.outputs[0].shape)
    corner = [0] * len(shape)
    match node.op:
        case core.Concat(axis):
            starts = accumulate((int(x.shape[axis]) for x in operands), initial=0)
            for x, start in zip(operands, starts, strict=False):
                yield x, core.replaced(corner, axis, start)
        case core.Pad(pads):
            x, fill = operands
            for axis, (before, after) in enumerate(map(core.static, pads)):
                for start, size in ((0, before), (shape[axis] - after, after)):
                    if size:
                        border = *x.shape[:axis], size, *shape[axis + 1 :]
                        yield core.broadcast_to(fill, border), core.replaced(corner, axis, start)
                corner[axis] = before
            yield x, corner
        case _:
            yield core.apply(node.op, *operands), corner


def _piece(operands: Operands, x: Value, starts: Sequence[int], whole: Sequence[int]) -> Piece:
    steps = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
    start = sum(first * step for first, step in zip(starts, steps, strict=True))
    box = Strided(x, start, merged(map(Run, core.static(x.shape), steps)))
    lengths = (each.runs[-1].size if each.runs else 1 for each in (next(readings(x)), box))
    columns = shorter_rows(math.gcd(*lengths))
    rows = box.with_inner([columns])
    assert rows is not None
    source, target = operands.view(x, [columns], lambda _: True), View(RESULT, x.dtype, start, *rows)
    return Piece(source, target, int(x.size) // columns, columns)
