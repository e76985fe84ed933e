"""Takes the zero points out of a product of 8-bit tensors, which leaves what a processor multiplies fastest.

With a = p + c for unsigned bytes p, and b = q + d for signed bytes q, the product is pq + c·Σq + d·Σp + Kcd.
"""

from onnx2jax import core
from onnx2jax.core import Dot, Node, Value
from onnx2jax.core.dtypes import FLOAT32, INT32, UINT8
from onnx2jax.rewrite.common.offset_bytes import offset_bytes
from onnx2jax.rewrite.rules import Site

_MAX_DEPTH = 2**16  # so many bytes add up exactly in float32


def split_zero_points(node: Node, site: Site) -> Value | None:
    match node:
        case Node(Dot() as op, (a, b)) if (
            op == Dot(((a.rank - 1,), (0,))) and b.rank == 2 and not b.node.varies
        ):
            left, right = offset_bytes(a, (a.rank - 1,)), offset_bytes(b, (0,))
            if not (left and right and core.at_most(b.shape[0], _MAX_DEPTH)):
                return None
            p, c, q, d = (
                _unsigned(left.codes),
                left.offset - 128,
                core.convert(right.codes, INT32),
                right.offset[0],
            )
            y = core.apply(op, core.convert(p, INT32), q) + c * (core.reduce_sum(q, 0) + d * q.shape[0])
            if right.is_symmetric:
                return y
            if p not in site.memo:
                site.memo[p] = [
                    core.convert(core.reduce_sum(core.convert(p, FLOAT32), -1, keepdims=True), INT32)
                ]
            return y + site.memo[p][0] * d
    return None


def _unsigned(codes: Value) -> Value:
    """Signed bytes plus 128."""
    match codes:
        case Value(core.Bitcast(), (Value(core.Binary("xor"), (source, _)) as flipped,)) if (
            source.dtype == UINT8
        ):
            if core.value_range(flipped.inputs[1]) == (128, 128):
                return source
    return core.convert(core.convert(codes, INT32) + 128, UINT8)
