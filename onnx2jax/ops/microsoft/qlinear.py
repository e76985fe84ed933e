"""The QLinear operators that ONNX Runtime's quantizer emits: dequantize, compute in float32, quantize."""

from collections.abc import Sequence
from typing import Unpack

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import FLOAT32, DType
from onnx2jax.ops.elementwise.activation import leaky_relu
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.quantization.integer_products import qlinear_conv, requantize
from onnx2jax.ops.quantization.quantize import centered, dequantize, quantize, saturated
from onnx2jax.ops.reductions.reduce import distinct_axes
from onnx2jax.ops.registry import MICROSOFT, Fixed, operator
from onnx2jax.ops.windows.conv import ConvAttributes
from onnx2jax.ops.windows.geometry import spatial_shape
from onnx2jax.ops.windows.pool import average_pool

operator("QuantizeLinear", domain=MICROSOFT)(quantize)
operator("DequantizeLinear", domain=MICROSOFT)(dequantize)


def _real(x: Value, scale: Value, zero: Value | None) -> Value:
    return dequantize(x, scalar("a scale", scale), zero)


def _zero_or_default(zero: Value | None, dtype: DType) -> Value:
    return core.constant(0, dtype) if zero is None else scalar("the result's zero point", zero)


def _quantized(y: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return quantize(y, scalar("the result's scale", scale), _zero_or_default(zero, dtype))


def _ratio(x: Value, y_scale: Value) -> Value:
    return x / scalar("the result's scale", y_scale)


def _shifted(steps: Value, zero: Value | None, dtype: DType) -> Value:
    """Adds the zero point to `steps`, then rounds and saturates.

    These kernels round after the sum, and QuantizeLinear before it, so ties may fall differently.
    """
    return saturated(steps + core.convert(_zero_or_default(zero, dtype), FLOAT32), dtype)


@operator("QLinearAdd", domain=MICROSOFT)
def qlinear_add(
    a: Value, a_scale: Fixed, a_zero: Value | None, b: Value, b_scale: Fixed, b_zero: Value | None,
    y_scale: Fixed, y_zero: Value | None = None,
) -> Value:  # fmt: skip
    steps = _real(a, _ratio(a_scale, y_scale), a_zero) + _real(b, _ratio(b_scale, y_scale), b_zero)
    return _shifted(steps, y_zero, a.dtype)


@operator("QLinearMul", domain=MICROSOFT)
def qlinear_mul(
    a: Value, a_scale: Fixed, a_zero: Value | None, b: Value, b_scale: Fixed, b_zero: Value | None,
    y_scale: Fixed, y_zero: Value | None = None,
) -> Value:  # fmt: skip
    one = core.constant(1, FLOAT32)
    product = _real(a, one, a_zero) * _real(b, one, b_zero)
    return _shifted(_real(product, _ratio(a_scale * b_scale, y_scale), None), y_zero, a.dtype)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(
    x: Value, x_scale: Fixed, x_zero: Value | None, y_scale: Fixed, y_zero: Value | None = None
) -> Value:
    return _quantized(core.sigmoid(_real(x, x_scale, x_zero)), y_scale, y_zero, x.dtype)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(
    x: Value, x_scale: Fixed, x_zero: Value | None, y_scale: Fixed, y_zero: Value | None = None,
    *, alpha: float = 0.01,
) -> Value:  # fmt: skip
    return _quantized(leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, x.dtype)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(
    x: Value,
    x_scale: Fixed,
    x_zero: Value | None,
    y_scale: Fixed,
    y_zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """Softmax of a quantized tensor, as defined in `opset`: before 13, all axes from `axis` on are one."""
    real, axis = _real(x, x_scale, x_zero), core.normalize_axis(axis, x.rank)
    if opset < 13:
        real = core.reshape(real, (*x.shape[:axis], core.product(x.shape[axis:])))
    return _quantized(core.reshape(core.softmax(real, axis), x.shape), y_scale, y_zero, x.dtype)


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Fixed, y_zero: Value, *inputs: Fixed, axis: int) -> Value:
    if not inputs or len(inputs) % 3:
        raise InvalidModelError("each tensor must be followed by its scale and its zero point")
    parts = [_real(*inputs[start : start + 3]) for start in range(0, len(inputs), 3)]
    return _quantized(core.concat(parts, axis), y_scale, y_zero, y_zero.dtype)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(
    condition: Value, a: Value, a_scale: Fixed, a_zero: Value, b: Value, b_scale: Fixed, b_zero: Value,
    y_scale: Fixed, y_zero: Value,
) -> Value:  # fmt: skip
    chosen = core.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _quantized(chosen, y_scale, y_zero, a.dtype)


@operator("QLinearReduceMean", domain=MICROSOFT)
def qlinear_reduce_mean(
    x: Value, x_scale: Fixed, x_zero: Value | None, y_scale: Fixed, y_zero: Value | None = None,
    *, axes: Sequence[int], keepdims: int,
) -> Value:  # fmt: skip
    axes = distinct_axes(axes, x.rank)
    steps = centered(x, None if x_zero is None else scalar("the zero point", x_zero))
    total, count = core.reduce_sum(steps, axes, bool(keepdims)), core.product(x.shape[i] for i in axes)
    y_scale = y_scale * core.convert(core.constant(count), y_scale.dtype)
    return requantize(total, scalar("the scale", x_scale), y_scale, _zero_or_default(y_zero, x.dtype))


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(
    x: Value, x_scale: Fixed, x_zero: Value, y_scale: Fixed, y_zero: Value, *, channels_last: int = 0
) -> Value:
    rank = len(spatial_shape(x))
    axes = range(1, rank + 1) if channels_last else range(2, rank + 2)
    return qlinear_reduce_mean(x, x_scale, x_zero, y_scale, y_zero, axes=axes, keepdims=1)


@operator("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    x: Value,
    x_scale: Fixed,
    x_zero: Value | None,
    y_scale: Fixed,
    y_zero: Value | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    channels = -1 if channels_last else 1
    mean = average_pool(
        _real(core.moveaxis(x, channels, 1), x_scale, x_zero),
        kernel_shape=kernel_shape, auto_pad=auto_pad, ceil_mode=ceil_mode,
        count_include_pad=count_include_pad, pads=pads, strides=strides,
    )  # fmt: skip
    return core.moveaxis(_shifted(_ratio(mean, y_scale), y_zero, x.dtype), 1, channels)


@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv_any_layout(
    x: Value, x_scale: Fixed, x_zero: Value, w: Value, w_scale: Fixed, w_zero: Value, y_scale: Fixed,
    y_zero: Value, b: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Unpack[ConvAttributes],
) -> Value:  # fmt: skip
    channels = -1 if channels_last else 1
    x = core.moveaxis(x, channels, 1)
    y = qlinear_conv(x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, b, **attributes)
    return core.moveaxis(y, 1, channels)
