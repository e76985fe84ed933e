"""Multiplies 8-bit matrices as such, and corrects for their zero points afterwards.

With a = p + c and b = q + d for int8 matrices p and q, the product is pq + c·Σq + d·Σp + Kcd. XLA's
int8 kernel is faster than its float one, sums exactly in int32, and leaves the weights at a byte each.
"""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Dot, Node, Value
from onnx2jax.core.dtypes import INT8, INT32, UINT8
from onnx2jax.rewrite.rules import Site


def byte_products(node: Node, site: Site) -> Value | None:
    match node:
        case Node(Dot() as op, (a, b)) if op == Dot(((a.rank - 1,), (0,))) and b.rank == 2:
            left, right = _bytes_and_offset(a, a.rank - 1), _bytes_and_offset(b, 0)
            return _corrected(op, *left, *right) if left and right else None
    return None


def _corrected(op: Dot, p: Value, c: Value, q: Value, d: Value) -> Value:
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
    match x:
        case Value(core.Convert(dtype), (source,)) if dtype == INT32 and source.dtype == INT8:
            return source, core.full(shape, 0, INT32)
        case Value(core.Convert(dtype), (source,)) if dtype == INT32 and source.dtype == UINT8:
            return core.bitcast(source ^ 128, INT8), core.full(shape, 128, INT32)
        case Value(core.Binary("sub"), (whole, Value(core.Broadcast(_, axes), (zero,)))):
            is_shared = axis not in axes or zero.shape[axes.index(axis)] == 1
            if is_shared and (found := _bytes_and_offset(whole, axis)):
                offset = core.apply(core.Broadcast(shape, axes), -zero)
                return found[0], offset + found[1]
    return None
