"""Multiplies 8-bit matrices as such, and corrects for their zero points afterwards.

With a = p + c and b = q + d for int8 matrices p and q, the product is pq + c·Σq + d·Σp + Kcd. XLA's
int8 kernel is faster than its float one, sums exactly in int32, and leaves the weights at a byte each.
"""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Dot, Node, Value
from onnx2jax.core.dtypes import INT32
from onnx2jax.rewrite.common.offset_bytes import OffsetBytes, offset_bytes
from onnx2jax.rewrite.rules import Site, only_on


@only_on(Dot)
def byte_products(node: Node, site: Site) -> Value | None:
    match node:
        case Node(Dot() as op, (a, b)) if op == Dot(((a.rank - 1,), (0,))) and b.rank == 2:
            left, right = offset_bytes(a, (a.rank - 1,)), offset_bytes(b, (0,))
            return _corrected(op, left, right) if left and right else None
    return None


def _corrected(op: Dot, left: OffsetBytes, right: OffsetBytes) -> Value:
    (p, c), (q, d) = left, right
    column_sums = core.reduce_sum(core.convert(q, INT32), 0) + d[0] * q.shape[0]
    if right.is_symmetric:
        return core.apply(replace(op, dtype=INT32), p, q) + c * column_sums
    # A column of ones gives the row sums, which XLA's integer reduction is slow at.
    product = core.apply(replace(op, dtype=INT32), p, core.pad_axis(q, 1, 0, 1, 1))
    return product[..., :-1] + c * column_sums + product[..., -1:] * d[0]
