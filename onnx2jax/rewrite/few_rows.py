"""Multiplies a few rows by a large weight without repacking the weight.

XLA on CPU repacks a product's right operand on every call, and with few rows that takes longer than
the arithmetic. The left operand is read in place, so the weight goes there, or else it is kept in the
layout that packs fastest. One row, as in a decode step, is bound by reading the weight, and XLA reads it
fastest as a batch of two halves.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value, dtypes
from onnx2jax.rewrite.transform import Rule

_FEW_ROWS = 64
_LANES = 16  # the rows become the vectorised axis, so a ragged count is slow, above all with AVX-512
_LARGE_WEIGHT = 2**16
_UNCACHED_WEIGHT = 2**19  # a smaller one, as in a recurrent step, is packed in cache at little cost


def few_rows(graph: Graph) -> Rule:
    return _in_place


def _in_place(node: Node, operands: Sequence[Value]) -> Value | None:
    op = node.op
    if not isinstance(op, Dot) or op.batch[0] or op.contract[0] != (operands[0].rank - 1,):
        return None
    x, weight = operands
    if weight.node.varies or weight.rank != 2 or not x.node.varies:
        return None
    if not core.is_static(x.shape + weight.shape) or weight.size < _LARGE_WEIGHT:
        return None
    rows, (axis,), shape = core.product(x.shape[:-1]), op.contract[1], node.outputs[0].shape
    if rows == 1 and x.dtype == dtypes.FLOAT32:
        y = _by_halves(core.flatten(x), weight, axis)
        return None if y is None else core.reshape(y, shape)
    if not 0 < rows <= _FEW_ROWS:
        return None
    transposed = rows * (weight.shape[0] + weight.shape[1])  # elements; each costs as much as packing 4
    if (rows > _LANES and rows % _LANES) or weight.size < max(_UNCACHED_WEIGHT, 4 * transposed):
        return core.apply(replace(op, contract=(op.contract[0], (0,))), x, core.moveaxis(weight, axis, 0))
    columns = core.stored(core.transpose(core.reshape(x, (rows, x.shape[-1])), (1, 0)))
    product = core.apply(Dot(((1,), (0,)), dtype=op.dtype), core.moveaxis(weight, axis, 1), columns)
    return core.reshape(core.transpose(core.stored(product), (1, 0)), shape)


def _by_halves(row: Value, weight: Value, axis: int) -> Value | None:
    """`axis` of the weight is summed over. The weight is halved as it is stored, so it needs no copy."""
    if isinstance(weight.op, core.Transpose):
        weight, axis = weight.node.inputs[0], 1 - axis
    if weight.shape[0] % 2:
        return None
    halves, batch = core.reshape(weight, (2, -1, weight.shape[1])), ([0], [0])
    if axis == 1:
        return core.dot(halves, core.stored(core.broadcast_to(row, (2, row.size))), ([2], [1]), batch)
    sums = core.dot(core.reshape(row, (2, -1)), halves, ([1], [1]), batch)
    return core.stored(sums[0] + sums[1])
