"""Multiplies 8-bit matrices as such, and corrects for their zero points afterwards.

With a = p + c and b = q + d for int8 matrices p and q, the product is pq + c·Σq + d·Σp + Kcd. XLA's
int8 kernel is faster than its float one, sums exactly in int32, and leaves the weights at a byte each.
"""

from collections.abc import Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value
from onnx2jax.core.dtypes import INT8, INT32, UINT8
from onnx2jax.rewrite.transform import Rule


def byte_products(graph: Graph) -> Rule:
    return _in_bytes


def _in_bytes(node: Node, operands: Sequence[Value]) -> Value | None:
    op = node.op
    if not isinstance(op, Dot) or op != Dot(((operands[0].rank - 1,), (0,))) or operands[1].rank != 2:
        return None
    left, right = _bytes_and_offset(operands[0], operands[0].rank - 1), _bytes_and_offset(operands[1], 0)
    if left is None or right is None:
        return None
    (p, c), (q, d) = left, right
    column_sums = core.reduce_sum(core.convert(q, INT32), 0) + d[0] * q.shape[0]
    known = core.precompute(d).data
    if known is not None and not known.any():
        return core.apply(replace(op, dtype=INT32), p, q) + c * column_sums
    # A column of ones gives the row sums, which XLA's integer reduction is slow at.
    product = core.apply(replace(op, dtype=INT32), p, core.pad_axis(q, 1, 0, 1, 1))
    return product[..., :-1] + c * column_sums + product[..., -1:] * d[0]


def _bytes_and_offset(x: Value, axis: int) -> tuple[Value, Value] | None:
    """`x` as an int8 tensor plus an offset of size 1 along `axis`, if it was made from bytes."""
    shape = core.replaced(x.shape, axis, 1)
    offset = core.full(shape, 0, INT32)
    if x.op == core.Binary("sub") and x.dtype == INT32:
        x, zero = x.node.inputs
        if not isinstance(zero.op, core.Broadcast):
            return None
        source = zero.node.inputs[0]
        if axis in zero.op.axes and source.shape[zero.op.axes.index(axis)] != 1:
            return None
        offset = core.apply(replace(zero.op, shape=shape), -source)
    if x.op != core.Convert(INT32) or (source := x.node.inputs[0]).dtype not in (INT8, UINT8):
        return None
    return (source, offset) if source.dtype == INT8 else (core.bitcast(source ^ 128, INT8), offset + 128)
