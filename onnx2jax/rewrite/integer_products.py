"""Computes products of small integers exactly, in float32.

XLA's float products are several times faster than its int32 ones, and a GPU has no int32
convolution. Every partial sum is exact while it stays within 2²⁴, so a longer sum is split.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.rewrite.transform import Rule

_EXACT = 2**24
_MAX_FACTOR = 256  # exact even where a product rounds its operands to bfloat16
_MAX_PIECES = 64


def integer_products(graph: Graph) -> Rule:
    return _in_float


def _in_float(node: Node, operands: Sequence[Value]) -> Value | None:
    op = node.op
    if not isinstance(op, core.Dot | core.Conv) or not dtypes.is_integer(operands[0].dtype):
        return None
    a, b = operands
    if node.outputs[0].dtype != a.dtype:
        return None
    largest = [max(1, *map(abs, core.value_range(x))) for x in operands]
    if isinstance(op, core.Conv):
        summed, axes = b.shape[:-1], (a.rank - 1, b.rank - 2)
    elif op.contract[0]:
        summed, axes = (
            tuple(a.shape[axis] for axis in op.contract[0]),
            (op.contract[0][-1], op.contract[1][-1]),
        )
    else:
        return None
    if max(largest) > _MAX_FACTOR or not core.is_static(summed) or 0 in summed:
        return None
    length = int(summed[-1])
    most = int(_EXACT // (largest[0] * largest[1] * int(core.product(summed[:-1]))))
    if most * _MAX_PIECES < length or (most < length and isinstance(op, core.Conv) and op.groups > 1):
        return None
    size = int(core.ceil_div(length, core.ceil_div(length, most)))
    products = []
    for start in range(0, length, size):
        parts = (
            x if size == length else core.narrow(x, axis, start, min(size, length - start))
            for x, axis in zip(operands, axes, strict=True)
        )
        products.append(
            core.convert(core.apply(op, *(core.convert(x, dtypes.FLOAT32) for x in parts)), a.dtype)
        )
    return sum(products[1:], products[0])
