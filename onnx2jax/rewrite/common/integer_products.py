"""Computes products of small integers exactly, in float32.

XLA's float products are several times faster than its int32 ones. Every partial sum is exact while it stays
within 2²⁴, so a longer sum is split.
"""

from onnx2jax import core
from onnx2jax.core import Node, Value, dtypes
from onnx2jax.rewrite.rules import Site, only_on

_EXACT = 2**24
_MAX_FACTOR = 256  # exact even where a product rounds its operands to bfloat16
_MAX_PIECES = 64


@only_on(core.Conv, core.Dot)
def integer_products(node: Node, site: Site) -> Value | None:
    match node:
        case Node(core.Conv(dtype=None), (a, b)) if dtypes.is_integer(a.dtype):
            return _in_float(node, b.shape[:-1], (a.rank - 1, b.rank - 2))
        case Node(core.Dot((left, right), dtype=None), (a, _)) if dtypes.is_integer(a.dtype) and left:
            return _in_float(node, tuple(a.shape[axis] for axis in left), (left[-1], right[-1]))
    return None


def _in_float(node: Node, summed: core.Shape, axes: tuple[int, int]) -> Value | None:
    """Computes an integer product or convolution in float32 pieces, or returns None if it cannot be exact.

    `summed` has the sizes of the axes that it sums over. The last of them may be split, and `axes` says which
    axis of each operand that is.
    """
    op, operands = node.op, node.inputs
    largest = [max(1, *map(abs, core.value_range(x))) for x in operands]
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
        product = core.apply(op, *(core.convert(x, dtypes.FLOAT32) for x in parts))
        products.append(core.convert(product, operands[0].dtype))
    return sum(products[1:], products[0])
