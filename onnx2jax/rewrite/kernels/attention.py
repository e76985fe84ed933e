"""Turns attention into one kernel: a product, steps on each row of its scores, and a product by values."""

from collections.abc import Mapping

from onnx2jax import core, numerics
from onnx2jax.core import Dot, Graph, Node, TensorType, Value
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, INT32
from onnx2jax.core.kernels.ops import Attend
from onnx2jax.core.kernels.views import RESULT, Run, View, merged
from onnx2jax.rewrite.kernels.operands import Operands, unwidened
from onnx2jax.rewrite.kernels.regions import FormulaWriter, Region, is_elementwise, is_sized, row_length
from onnx2jax.rewrite.kernels.strides import readings


def _is_batched_product(node: Node) -> bool:
    """Whether it multiplies matrices of floats whose batch axes lead, and the right one has one free axis."""
    match node:
        case Node(Dot(((summed,), (_,)), (batch, paired)), (a, b)) if b.node.varies and is_sized(node):
            is_plain = batch == paired == tuple(range(len(batch))) and b.rank == len(batch) + 2
            return is_plain and summed == a.rank - 1 and a.dtype == node.outputs[0].dtype == FLOAT32
    return False


def _heads(node: Node) -> core.Size:
    return core.product(node.inputs[1].shape[:-2])


def find_attention(graph: Graph, last: Node) -> tuple[Region, Node] | None:
    """The region that ends in the product by the values, and the product that makes its scores."""
    if not _is_batched_product(last):
        return None
    scores, keys, firsts = last.inputs[0], last.inputs[0].shape[-1], list[Node]()

    def takes(node: Node) -> bool:
        if node is last or node in firsts:
            return True
        if (
            node.outputs[0].size not in (scores.size, scores.size // keys)
            or node.outputs[0] is last.inputs[1]
        ):
            return False
        if any(user in firsts for user in graph.users[node.outputs[0]]):
            return False
        if not firsts and _is_batched_product(node) and node.outputs[0].size == scores.size:
            firsts.extend([node] * (node.outputs[0].shape[-1] == keys and _heads(node) == _heads(last)))
            return bool(firsts)
        return is_elementwise(node) or row_length(node) == keys

    region = Region.grown(graph, last, takes).from_on(firsts.__contains__)
    is_softmax = any(isinstance(node.op, core.Softmax | core.Reduce) for node in region.nodes)
    return (region, firsts[0]) if is_softmax and scores.node in region.nodes else None


def has_attention(body: Graph) -> bool:
    """Whether the body of a composite, once it is inlined, will become this kernel."""
    if numerics.has_float16(body):
        body = numerics.widen_halves(body, widen_products=True)
    return any(find_attention(body, node) for node in reversed(body.nodes))


def attend(
    graph: Graph, region: Region, first: Node, operands: Operands, new: Mapping[Value, Value]
) -> Value:
    last, (y,) = region.root, region.root.outputs
    assert isinstance(first.op, Dot) and isinstance(last.op, Dot)
    q, k, v = (unwidened(new[x], FLOAT16) for x in (*first.inputs, last.inputs[1]))
    k, v = core.moveaxis(k, first.op.contract[1][0], -1), core.moveaxis(v, last.op.contract[1][0], -2)
    (keys, depth), columns, heads = core.static(k.shape[-2:]), int(v.shape[-1]), int(_heads(last))
    rows = int(y.size) // columns
    weigh = FormulaWriter(operands, rows, keys, new).write(region, last.inputs[0], first.outputs[0])
    views = operands.view(q, [depth]), operands.view(k, [keys, depth]), operands.view(v, [keys, columns])
    # The result lies as its one user would transpose it.
    perm = next(
        (x.op.perm for x in graph.users[y] if x and isinstance(x.op, core.Transpose)), tuple(range(y.rank))
    )
    perm = perm if perm[-1] == y.rank - 1 else tuple(range(y.rank))
    shape, back = core.static([y.shape[i] for i in perm]), [perm.index(i) for i in range(y.rank)]
    runs = merged(Run(shape[i], int(core.product(shape[i + 1 :]))) for i in back[:-1])
    head, out = (
        (operands.processor, (TensorType(FLOAT32, shape),), heads),
        View(RESULT, FLOAT32, 0, runs, (1,)),
    )
    count = _real_keys(region, keys, new)
    length = None if count is None else operands.view(core.broadcast_to(count, (heads,)), [], lambda _: True)
    kernel = Attend(*head, *views, out, rows // heads, keys, depth, columns, weigh, length)
    return core.transpose(operands.apply(kernel)[0], back)


def _real_keys(region: Region, keys: int, new: Mapping[Value, Value]) -> Value | None:
    """The number of keys that are not padding, as a scalar, if the softmax tells it."""
    for node in (x for x in region.nodes if isinstance(x.op, core.HidePadding)):
        match next(readings(new.get(node.inputs[0], node.inputs[0]))).source:
            case Value(core.Compare("lt"), (index, size)) if index.size == keys:
                if (count := next(readings(size)).source).size == 1:
                    return core.convert(core.reshape(count, ()), INT32)
    return None
