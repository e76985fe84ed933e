"""Convolutions in any number of dimensions.

Core convolutions are channels-last, so each is wrapped in transposes, which rewrites cancel.
"""

from collections.abc import Sequence
from typing import TypedDict

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.ops.elementwise.activation import swish
from onnx2jax.ops.registry import operator
from onnx2jax.ops.windows.geometry import Window, kernel_taps, spatial_shape, transposed_windows, windows


class ConvAttributes(TypedDict, total=False):
    """Conv's attributes, for the operators that pass them on to it."""

    auto_pad: str
    dilations: Sequence[int]
    group: int
    kernel_shape: Sequence[int]
    pads: Sequence[int]
    strides: Sequence[int]


def add_bias(y: Value, b: Value | None) -> Value:
    if b is None:
        return y
    core.check_shape("the bias", b, y.shape[1:2])
    return y + core.broadcast_to(b, y.shape, [1])


def _convolve(x: Value, w: Value, axes: Sequence[Window], group: int, transposed: bool = False) -> Value:
    for i, axis in enumerate(axes, start=2):  # a window with padding in it would carry a NaN too far
        w = core.narrow(w, i, 0, axis.taps) if isinstance(w.shape[i], core.Dim) else w
    if group < 1:
        raise InvalidModelError(f"group is {group}, but must be at least 1")
    y = core.conv(
        core.moveaxis(x, 1, -1),
        core.transpose(w, (*range(2, w.rank), *((0, 1) if transposed else (1, 0)))),
        [axis.stride for axis in axes],
        [axis.dilation for axis in axes],
        [axis.pads for axis in axes],
        group,
        transposed=transposed,
    )
    return core.moveaxis(y, -1, 1)


@operator("Conv")
def conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    axes = windows(spatial_shape(x), kernel_taps(w, x.rank, kernel_shape), strides, dilations, pads, auto_pad)
    return add_bias(_convolve(x, w, axes, group), b)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    b: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    output_padding: Sequence[int] | None = None,
    output_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Splits odd padding the same way at every opset.

    Opset 1's formula splits it the other way, against its own `auto_pad`, and is ignored.
    """
    sizes = spatial_shape(x)
    plain = windows(sizes, kernel_taps(w, x.rank, kernel_shape), strides, dilations, pads, auto_pad)
    axes = transposed_windows(sizes, plain, auto_pad, output_padding, output_shape)
    return add_bias(_convolve(x, w, axes, group, transposed=True), b)


@operator("CausalConvWithState", since=27)
def causal_conv_with_state(
    x: Value,
    w: Value,
    b: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    core.check_choice("activation", activation, ("none", "silu", "swish"))
    core.check_rank("the input", x, 3)
    batch, channels, length = x.shape
    (window,) = windows([length], kernel_taps(w, 3, None), dilations=[dilation])
    core.check_shape("the kernel", w, (channels, 1, window.taps))
    state_shape = (batch, channels, window.span - 1)
    past_state = core.full(state_shape, 0, x.dtype) if past_state is None else past_state
    core.check_shape("past_state", past_state, state_shape)
    history = core.concat([past_state, x], 2)
    y = add_bias(_convolve(history, w, [window], max(int(w.shape[0]), 1)), b)
    if activation != "none":
        y = core.convert(swish(core.widen(y)), x.dtype)
    return y, core.narrow(history, 2, length, window.span - 1)
