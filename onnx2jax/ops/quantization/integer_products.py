"""Products and convolutions of quantized tensors. The sums are exact, in int32."""

from typing import Unpack

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import FLOAT32
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.quantization.quantize import centered, nearest_step, saturated, spread
from onnx2jax.ops.registry import Fixed, operator
from onnx2jax.ops.windows.conv import ConvAttributes, add_bias, conv


@operator("MatMulInteger", since=10)
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    a_zero = None if a_zero is None else _per_row("A's zero point", a_zero, a)
    b_zero = None if b_zero is None else _per_column("B's zero point", b_zero, b)
    return centered(a, a_zero) @ centered(b, b_zero)


@operator("QLinearMatMul", since=10)
def qlinear_matmul(
    a: Value,
    a_scale: Fixed,
    a_zero: Value,
    b: Value,
    b_scale: Fixed,
    b_zero: Value,
    y_scale: Fixed,
    y_zero: Value,
) -> Value:
    total = matmul_integer(a, b, a_zero, b_zero)
    return requantize(total, product_scale(a, a_scale, b, b_scale), y_scale, y_zero)


@operator("ConvInteger", since=10)
def conv_integer(
    x: Value,
    w: Value,
    x_zero: Value | None = None,
    w_zero: Value | None = None,
    **attributes: Unpack[ConvAttributes],
) -> Value:
    return conv(
        centered(x, None if x_zero is None else scalar("the input's zero point", x_zero)),
        centered(w, None if w_zero is None else spread("the kernel's zero point", w_zero, w, 0)),
        **attributes,
    )


@operator("QLinearConv", since=10)
def qlinear_conv(
    x: Value,
    x_scale: Fixed,
    x_zero: Value,
    w: Value,
    w_scale: Fixed,
    w_zero: Value,
    y_scale: Fixed,
    y_zero: Value,
    b: Value | None = None,
    **attributes: Unpack[ConvAttributes],
) -> Value:
    total = conv_integer(x, w, x_zero, w_zero, **attributes)
    scale = scalar("the input's scale", x_scale) * core.along(w_scale, 1, total.rank)
    return requantize(add_bias(total, b), scale, y_scale, y_zero)


def requantize(total: Value, scale: Value, y_scale: Value, y_zero: Value) -> Value:
    """Quantizes integers that are in units of `scale` to another scale and zero point.

    The two scales are divided first, as in other runtimes.
    """
    ratio = scale / core.widen(scalar("the result's scale", y_scale))
    steps = nearest_step(core.convert(total, FLOAT32) * core.broadcast_to(ratio, total.shape))
    return saturated(steps + core.convert(scalar("the result's zero point", y_zero), FLOAT32), y_zero.dtype)


def product_scale(a: Value, a_scale: Value, b: Value, b_scale: Value) -> Value:
    """The unit of the integer product of `a` and `b`, in a shape that broadcasts against it."""
    rows, columns = _per_row("A's scale", a_scale, a), _per_column("B's scale", b_scale, b)
    if b.rank == 1 and rows.rank:  # a vector operand leaves no axis in the product
        rows = core.squeeze(rows, -1)
    if a.rank == 1 and columns.rank:
        columns = core.squeeze(columns, -2)
    return core.widen(rows) * core.widen(columns)


def _per_row(name: str, parameter: Value, matrix: Value) -> Value:
    return _constant_along(-1, name, parameter, matrix)


def _per_column(name: str, parameter: Value, matrix: Value) -> Value:
    return _constant_along(-2, name, parameter, matrix)


def _constant_along(summed: int, name: str, parameter: Value, matrix: Value) -> Value:
    """Reshapes a scale or zero point to a scalar, or to matrices of size 1 along the axis that is summed."""
    if matrix.rank < 2 or parameter.size == 1:
        return scalar(name, parameter)
    if parameter.rank == 1:
        parameter = core.unsqueeze(parameter, summed)
    core.check_shape(
        name, parameter, core.replaced(matrix.shape[-parameter.rank :], parameter.rank + summed, 1)
    )
    return parameter
