"""Linear quantization per tensor, per axis and per block.

For gradients, rounding counts as the identity, and a value that saturates gets none.
"""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Size, Value, dtypes
from onnx2jax.core.dtypes import FLOAT32, INT32, UINT8, DType
from onnx2jax.ops.elementwise.cast import cast_to
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.registry import Fixed, operator


@operator("QuantizeLinear", since=23)
def quantize_linear(
    x: Value,
    scale: Fixed,
    zero_point: Fixed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = _quantized_dtype(zero_point, output_dtype)
    natural = scale.dtype if scale.dtype in dtypes.STANDARD_FLOATS else FLOAT32
    working = dtypes.from_onnx(precision) if precision else natural
    divisor = spread("the scale", _rounded_to(working, scale), x, axis, block_size)
    steps = _rounded_to(working, _rounded_to(working, x) / divisor)
    if dtypes.is_integer(dtype):
        steps = nearest_step(steps)
    if zero_point is not None:
        steps += spread("the zero point", core.convert(zero_point, steps.dtype), x, axis, block_size)
    if dtypes.is_integer(dtype):
        return saturated(steps, dtype)
    return core.with_gradient(cast_to(steps, dtype, saturate), _unless_saturated(steps, steps, dtype))


@operator("QuantizeLinear", since=10)
def quantize(
    x: Value,
    scale: Fixed,
    zero_point: Fixed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    """QuantizeLinear before opset 23, which leaves the precision open. It is float32, as in ONNX Runtime."""
    scale = core.widen(scale)
    return quantize_linear(
        x, scale, zero_point, axis=axis, block_size=block_size, output_dtype=output_dtype, saturate=saturate
    )


@operator("DequantizeLinear", since=10)
def dequantize(
    x: Value,
    scale: Fixed,
    zero_point: Fixed | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else scale.dtype
    if dtype not in dtypes.STANDARD_FLOATS:
        raise InvalidModelError(
            f"cannot dequantize to {dtypes.dtype_name(dtype)}: set output_dtype to a float"
        )
    scale = core.widen(scale)
    steps = core.convert(x, scale.dtype)
    if zero_point is not None:
        steps -= spread("the zero point", core.convert(zero_point, scale.dtype), x, axis, block_size)
    y = core.convert(steps * spread("the scale", scale, x, axis, block_size), dtype)
    bits, least = (
        dtypes.bit_width(x.dtype),
        dtypes.finite_range(x.dtype)[0] if dtypes.is_signed(x.dtype) else 0,
    )
    return core.dequantized(
        y, x, {"scales": scale, "zeros": zero_point}, axis=axis, block_size=block_size, bits=bits, least=least
    )


@operator("DynamicQuantizeLinear", since=11)
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """Quantizes `x` to uint8 over its own range, and also returns the scale and the zero point.

    The range gets no gradient: through it, the rounding errors of all elements would land on two.
    """
    x = core.widen(x)
    low, high = (core.stop_gradient(core.reduce(name, x)) for name in ("min", "max"))
    low, high = core.minimum(low, 0), core.maximum(high, 0)
    scale = core.where(core.equal(low, high), 1, (high - low) / 255)
    zero_point = _clipped(core.unary("round", -low / scale), UINT8)
    return quantize(x, scale, zero_point), scale, zero_point


def _rounded_to(precision: DType, x: Value) -> Value:
    """Rounds `x` to `precision`, and returns it in at least float32."""
    return core.widen(core.rounded(core.convert(x, precision)))


def _quantized_dtype(zero_point: Value | None, output_dtype: int) -> DType:
    dtype = dtypes.from_onnx(output_dtype) if output_dtype else UINT8
    if zero_point is None:
        return dtype
    if output_dtype and dtype != zero_point.dtype:
        raise InvalidModelError(
            f"output_dtype is {dtypes.dtype_name(dtype)}, but the zero point is {zero_point}"
        )
    return zero_point.dtype


def nearest_step(x: Value) -> Value:
    """The nearest whole number, with ties to even, and with the gradient of `x` itself."""
    return core.with_gradient(core.unary("round", x), x)


def saturated(x: Value, dtype: DType) -> Value:
    """The nearest integer of `dtype`, with ties to even. It carries a gradient to where it is dequantized."""
    steps = core.unary("round", x)
    return core.with_gradient(_clipped(steps, dtype), _unless_saturated(x, steps, dtype))


def _clipped(steps: Value, dtype: DType) -> Value:
    return core.convert(core.clip(steps, *dtypes.finite_range(dtype)), dtype)


def _unless_saturated(x: Value, steps: Value, dtype: DType) -> Value:
    """`x` where its `steps` fit in `dtype`, and a constant elsewhere."""
    low, high = dtypes.finite_range(dtype)
    return core.where((steps >= low) & (steps <= high), x, 0)


def centered(x: Value, zero_point: Value | None) -> Value:
    """Quantized integers as int32 distances from their zero point."""
    x = core.convert(x, INT32)
    return x if zero_point is None else x - core.convert(zero_point, INT32)


def spread(name: str, parameter: Value, x: Value, axis: int, block_size: Size = 0) -> Value:
    """Broadcasts a scale or zero point, of a tensor, an axis or blocks, to the shape of `x`."""
    if core.exceeds(0, block_size):
        raise InvalidModelError(f"block_size is {block_size}, but cannot be negative")
    if parameter.shape in ((), (1,)) or (x.rank <= 1 and axis == 1):  # a vector lacks the default axis
        return core.broadcast_to(scalar(name, parameter), x.shape)
    axis = core.normalize_axis(axis, x.rank)
    size = x.shape[axis]
    if block_size == 0:
        core.check_shape(f"for axis {axis} of {x}, {name}", parameter, [size])
        return core.broadcast_to(parameter, x.shape, [axis])
    blocks, repeats = core.ceil_div(size, block_size), core.min_size(block_size, size)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    core.check_shape(f"for blocks of {block_size} in {x}, {name}", parameter, (*before, blocks, *after))
    repeated = core.broadcast_to(core.unsqueeze(parameter, axis + 1), (*before, blocks, repeats, *after))
    return core.narrow(core.reshape(repeated, (*before, blocks * repeats, *after)), axis, 0, size)
