"""Decides which nodes become a kernel. Each function is asked about the node that would be its last."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import Graph, Node, TensorType, Value
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, INT32
from onnx2jax.core.graph import origin
from onnx2jax.core.kernels.formulas import Formula
from onnx2jax.core.kernels.ops import ColumnSums, Rows
from onnx2jax.rewrite.common.whole_sums import needs_whole_sums
from onnx2jax.rewrite.kernels.attention import attend, find_attention
from onnx2jax.rewrite.kernels.operands import Operands, unwidened
from onnx2jax.rewrite.kernels.products import Builder, Ending, builder_for
from onnx2jax.rewrite.kernels.regions import (
    MAX_NODES,
    FormulaWriter,
    Region,
    is_elementwise,
    is_sized,
    row_length,
    without_leading_moves,
)
from onnx2jax.rewrite.kernels.strides import readings, shorter_rows

MIN_WORK = 2**12  # multiplications; XLA's own loops do less in the time that a call takes
MIN_ELEMENTS = 2**8, 2**14  # of a kernel that reduces its rows, and of any other
_MIN_COLUMNS = 8
_CHUNK = 2**14  # elements, whose columns one task adds up


@dataclass(frozen=True)
class Fusion:
    """A region, and the function that builds its result from the present values of its operands."""

    region: Region
    subject: str
    build: Callable[[Operands, Mapping[Value, Value]], Value]


def fuse_attention(graph: Graph, root: Node, taken: set[Node]) -> Fusion | None:
    if (found := find_attention(graph, root)) is None:
        return None
    return Fusion(found[0], "Attention", lambda operands, new: attend(graph, *found, operands, new))


def fuse_products(graph: Graph, root: Node, taken: set[Node]) -> Fusion | None:
    """Takes a product and the elementwise steps after it. Of several products, it takes the last."""
    found: dict[Node, Builder] = {}

    def takes(node: Node) -> bool:
        if any(user in found for user in graph.users.get(node.outputs[0], ())):
            return False
        if not found and _work(node) >= MIN_WORK and (builder := builder_for(node)):
            found[node] = builder
        return node in found or is_elementwise(node)

    grown = Region.grown(graph, root, takes, taken)
    if not found:
        taken |= grown.nodes  # or each would search again
        return None
    region = grown.from_on(found.__contains__)
    ((product, builder),), (y,) = found.items(), root.outputs

    taken.update(x.node for x in product.inputs if x.op == core.Convert(INT32))  # it reads the narrow source

    def build(operands: Operands, new: Mapping[Value, Value]) -> Value:
        def finish(columns: int) -> Formula:
            return FormulaWriter(operands, int(y.size) // columns, columns, new).write(
                region, y, product.outputs[0]
            )

        notes = (x for x in region.nodes if isinstance(x.op, core.SpareRows))
        is_real = next((new[x.inputs[1]] for x in notes), None)
        ending = Ending(operands, y.type, finish, needs_whole_sums(product, graph.users), is_real)
        origin.set(product.origin)  # profiles name a kernel after its product
        return operands.apply(builder([new[x] for x in product.inputs], ending))[0]

    return Fusion(region, type(product.op).__name__, build)


def _work(node: Node) -> int:
    if isinstance(node.op, core.ReduceWindow):
        return int(node.outputs[0].size * core.product(node.op.window))
    return (
        int(node.outputs[0].size * node.inputs[1].size // max(node.inputs[1].shape[-1:], default=1))
        if node.inputs[1:]
        else 0
    )


def fuse_rows(graph: Graph, root: Node, taken: set[Node], *, any_size: bool = False) -> Fusion | None:
    """Takes elementwise steps with the reductions of their rows, or with a sum of their columns."""
    if not is_sized(root) or not root.inputs:
        return None
    if isinstance(root.op, core.Reduce) and row_length(root) is None:
        return _column_sums(graph, root, taken, any_size)
    limits = (1, 1) if any_size else MIN_ELEMENTS
    (y, *_), shape = root.outputs, list[int]()  # the rows and the columns, once a node has shown them

    def takes(node: Node) -> bool:
        if is_elementwise(node):
            return True
        if (length := row_length(node)) is None or length < _MIN_COLUMNS:
            return False
        own = [int(max(node.inputs[0].size, node.outputs[0].size)) // length, length]
        if not shape and y.size in (own[0], own[0] * length) and _reduces(node):
            shape[:] = own
        return shape == own

    region = Region.grown(graph, root, takes, taken)
    if any(isinstance(node.op, core.Reduce | core.Softmax) for node in region.nodes):
        (rows, columns), least = shape, limits[0]
    else:
        if not all(map(is_elementwise, region.nodes)):
            region = Region.grown(graph, root, is_elementwise, taken)
        if y.dtype.kind != "f" and any(isinstance(x.op, core.Gather) for n in region.nodes for x in n.inputs):
            return None  # a step down a tree: XLA does it in the loop of its gathers, which it need not store
        if _only_blends_gathers(region):
            taken |= region.nodes
            return None
        least = limits[1]
        columns = _natural_columns(region, y) if y.size >= least else 1
        rows = int(y.size) // columns
    region = without_leading_moves(region)
    if root not in region.nodes or rows * columns < least or columns < _MIN_COLUMNS:
        taken |= region.nodes if len(region.nodes) > MAX_NODES // 2 else set()  # or each would search again
        return None

    def build(operands: Operands, new: Mapping[Value, Value]) -> Value:
        formula = FormulaWriter(operands, rows, columns, new).write(region, y)
        return operands.apply(Rows(operands.processor, (y.type,), rows, columns, formula))[0]

    return Fusion(region, "rows", build)


def fuse_small_rows(graph: Graph, root: Node, taken: set[Node]) -> Fusion | None:
    """Also takes the rows that are too few for a kernel to be faster than XLA."""
    return fuse_rows(graph, root, taken, any_size=True)


def _only_blends_gathers(region: Region) -> bool:
    """Whether it is a weighted sum of gathers, as in a Resize. XLA does that without storing them."""
    read = {x for node in region.nodes for x in node.inputs if x.node.varies and x.node not in region.nodes}
    is_linear = all(x.op in (core.Binary("add"), core.Binary("mul")) for x in region.nodes)
    return is_linear and sum(isinstance(x.op, core.Gather) for x in read) > 1


def _reduces(node: Node) -> bool:
    """Whether it is a reduction, or a broadcast of what a few elementwise steps make of one."""
    level = [node]
    for _ in range(12):
        if any(
            isinstance(x.op, core.Reduce | core.Softmax) and row_length(x) == row_length(node) for x in level
        ):
            return True
        level = [y.node for x in level if x is node or is_elementwise(x) for y in x.inputs if y.node.varies][
            :8
        ]
    return False


def _natural_columns(region: Region, y: Value) -> int:
    """The longest rows, up to a limit, along which every operand is either whole or repeated."""
    length = int(y.size)
    operands = (x for node in region.nodes for x in node.inputs if x.node not in region.nodes)
    for x in (unwidened(x, FLOAT16) for x in operands):
        runs = next((each.runs for each in readings(x) if each.runs and each.runs[-1].step in (0, 1)), ())
        length = math.gcd(length, runs[-1].size) if runs else length
    return shorter_rows(length)


def _column_sums(graph: Graph, root: Node, taken: set[Node], any_size: bool) -> Fusion | None:
    """Sums over the pixels of channels-last images. It leaves a sum of the chunks and a group's channels."""
    assert isinstance(root.op, core.Reduce)
    (x,), axes = root.inputs, root.op.axes
    if root.op.name != "sum" or x.dtype != FLOAT32 or not axes:
        return None
    shape, first = core.static(x.shape), min(axes)
    end = next(i for i in range(first, x.rank + 1) if i not in axes)
    count, length, columns = (math.prod(part) for part in (shape[:first], shape[first:end], shape[end:]))
    if columns < _MIN_COLUMNS or (not any_size and (length < _MIN_COLUMNS or x.size < MIN_ELEMENTS[1])):
        return None
    region = Region.grown(graph, root, lambda node: node is root or is_elementwise(node), taken)
    region = without_leading_moves(region)
    chunk = length if any_size else min(max(_CHUNK // columns, 16), length)

    def build(operands: Operands, new: Mapping[Value, Value]) -> Value:
        formula = FormulaWriter(operands, count * length, columns, new).write(region, x)
        result = TensorType(FLOAT32, (*shape[:first], -(-length // chunk), *shape[end:]))
        (sums,) = operands.apply(
            ColumnSums(operands.processor, (result,), count, length, chunk, columns, formula)
        )
        rest = [first, *(axis - end + first + 1 for axis in axes if axis > end)]
        return core.reshape(
            core.reduce_sum(sums, [i for i in rest if sums.shape[i] != 1]), root.outputs[0].shape
        )

    return Fusion(region, "Reduce", build)
