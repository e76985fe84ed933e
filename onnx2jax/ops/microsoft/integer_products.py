"""Integer matrix products that ONNX Runtime fuses with the scaling around them."""

from onnx2jax import core
from onnx2jax.core import Value, dtypes
from onnx2jax.core.dtypes import INT32, UINT32
from onnx2jax.ops.operands import check_together
from onnx2jax.ops.quantization.integer_products import matmul_integer, product_scale, requantize
from onnx2jax.ops.quantization.quantize import dynamic_quantize
from onnx2jax.ops.registry import MICROSOFT, Fixed, operator


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Fixed,
    b_scale: Fixed,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """An integer product, scaled to floats, plus a bias.

    Both scales broadcast against the product, since the optimizer that fuses them may have swapped the two.
    """
    total, scale = matmul_integer(a, b, a_zero, b_zero), core.widen(a_scale) * core.widen(b_scale)
    scale = core.reshape(scale, ()) if scale.size == 1 else scale
    y = core.convert(total, scale.dtype) * core.broadcast_to(scale, total.shape)
    if bias is not None:
        y += core.broadcast_to(core.convert(bias, y.dtype), y.shape)
    return core.convert(y, a_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Fixed, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@operator("QGemm", domain=MICROSOFT)
def quantized_gemm(
    a: Value,
    a_scale: Fixed,
    a_zero: Value | None,
    b: Value,
    b_scale: Fixed,
    b_zero: Value | None,
    c: Value | None = None,
    y_scale: Fixed | None = None,
    y_zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """Gemm of quantized matrices, where `c` is in the units of their integer product.

    The result is a float unless it has a scale and a zero point.
    """
    core.check_rank("A", a, 2)
    core.check_rank("B", b, 2)
    a, b = (core.transpose(x, (1, 0)) if flip else x for x, flip in ((a, transA), (b, transB)))
    total, scale = matmul_integer(a, b, a_zero, b_zero), product_scale(a, a_scale * alpha, b, b_scale)
    if c is not None:
        total += core.broadcast_to(c, total.shape)
    check_together(y_scale=y_scale, y_zero_point=y_zero)
    if y_scale is None or y_zero is None:
        return core.convert(total, scale.dtype) * scale
    return requantize(total, scale, y_scale, y_zero)


@operator("MatMulInteger16", domain=MICROSOFT)
def matmul_integer_16(a: Value, b: Value) -> Value:
    signed = dtypes.is_signed(a.dtype) or dtypes.is_signed(b.dtype)
    return core.convert(matmul_integer(a, b), INT32 if signed else UINT32)
