"""Gives each product, convolution and pool of small integers the form in which it runs fastest.

This comes before any kernel is made, since a kernel hides how small the integers are that it computes.
"""

from onnx2jax import core
from onnx2jax.core import Conv, Node, Value
from onnx2jax.core.dtypes import FLOAT32, INT8, INT32, UINT8, DType
from onnx2jax.core.kernels.formulas import INT16
from onnx2jax.rewrite.common.integer_products import integer_products
from onnx2jax.rewrite.cpu.byte_products import byte_products
from onnx2jax.rewrite.kernels.products import FEW_CHANNELS, builder_for
from onnx2jax.rewrite.kernels.regions import is_sized
from onnx2jax.rewrite.kernels.zero_points import split_zero_points
from onnx2jax.rewrite.rules import Site, only_on


@only_on(core.Dot, Conv, core.ReduceWindow)
def narrow_operands(node: Node, site: Site) -> Value | None:
    """Takes the first form that applies: a kernel's on 8 or 16 bits, XLA's on bytes, or exact floats."""
    match node:
        case Node(core.Dot() | Conv(), (x, _)) if core.dtypes.is_integer(x.dtype):
            forms = (split_zero_points, _in_pairs, byte_products, integer_products)
            return next((y for form in forms if (y := form(node, site)) is not None), None)
        case Node(core.ReduceWindow("max") as op, (x,)) if x.dtype in (INT8, UINT8):
            return core.convert(core.apply(op, core.convert(x, FLOAT32)), x.dtype)
    return None


def _in_pairs(node: Node, site: Site) -> Value | None:
    """Spells a convolution on 16-bit integers, of which one instruction multiplies and adds two.

    Its operands have lost their zero points, so the padding is zero and nothing needs a correction.
    """
    op, (x, kernel) = node.op, node.inputs
    if not (isinstance(op, Conv) and x.dtype == INT32 and is_sized(node) and kernel.shape[-2] > FEW_CHANNELS):
        return None
    spare, stored = int(kernel.shape[-2]) % 2, INT8 if _fits(kernel, INT8) else INT16
    if not (_fits(x, INT16) and _fits(kernel, stored)) or (spare and op.groups > 1):
        return None
    x, kernel = core.convert(x, INT16), core.convert(kernel, stored)
    pair = core.pad_axis(x, -1, 0, spare), core.pad_axis(kernel, -2, 0, spare)
    y = core.apply(op, *(core.convert(each, INT32) for each in pair))
    return y if builder_for(y.node) else None


def _fits(x: Value, dtype: DType) -> bool:
    (low, high), (least, most) = core.value_range(x), core.dtypes.finite_range(dtype)
    return least <= low and high <= most
