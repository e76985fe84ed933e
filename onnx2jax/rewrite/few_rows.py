"""Multiplies a few rows by a large weight with the weight on the left.

XLA on CPU repacks a product's right operand on every call, and with few rows that takes longer than
the arithmetic. The left operand is read in place.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value
from onnx2jax.rewrite.transform import Rule
from onnx2jax.rewrite.windows import stored

_FEW_ROWS = 64
_LARGE_WEIGHT = 2**18
_LONG_ROW = 1024  # XLA has a kernel of its own for one shorter row, which packs nothing


def swap_few_rows(graph: Graph) -> Rule:
    return _swapped


def _swapped(node: Node, operands: Sequence[Value]) -> Value | None:
    op = node.op
    if not isinstance(op, Dot) or op.batch[0] or op.contract[0] != (operands[0].rank - 1,):
        return None
    x, weight = operands
    if (
        weight.node.varies
        or weight.rank != 2
        or not x.node.varies
        or not core.is_static(x.shape + weight.shape)
    ):
        return None
    rows = core.product(x.shape[:-1])
    if not 0 < rows <= _FEW_ROWS or weight.size < _LARGE_WEIGHT or (rows == 1 and x.shape[-1] < _LONG_ROW):
        return None
    columns = stored(core.transpose(core.reshape(x, (rows, x.shape[-1])), (1, 0)))
    product = core.apply(
        Dot(((1,), (0,)), dtype=op.dtype), core.moveaxis(weight, op.contract[1][0], 1), columns
    )
    return core.reshape(core.transpose(stored(product), (1, 0)), node.outputs[0].shape)
