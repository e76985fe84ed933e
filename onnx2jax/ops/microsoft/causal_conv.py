"""ONNX Runtime's CausalConvWithState, which adds layouts and longer states to the standard operator."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, UnsupportedError, Value
from onnx2jax.ops.microsoft.state_window import latest_state, windowed
from onnx2jax.ops.operands import fit_axis
from onnx2jax.ops.registry import MICROSOFT, operator
from onnx2jax.ops.windows import conv


@operator("CausalConvWithState", domain=MICROSOFT)
def causal_conv_with_state(
    x: Value,
    w: Value,
    b: Value | None = None,
    past_state: Value | None = None,
    *,
    activation: str = "none",
    channels_last: int = 0,
    dilation: int = 1,
    input_channel_offset: int = 0,
    input_channels: int = 0,
    ndim: int = 1,
    state_channels_last: int = -1,
    state_length: int = 0,
    state_update_capacity: int = 0,
    state_window: int = 0,
) -> list[Value | None]:
    if ndim != 1:
        raise UnsupportedError(f"ndim is {ndim}, but only 1 is supported, as in ONNX Runtime")
    core.check_choice("channels_last", channels_last, (0, 1))
    core.check_choice("state_channels_last", state_channels_last, (-1, 0, 1))
    core.check_choice("state_update_capacity", state_update_capacity, range(9))
    core.check_rank("the input", x, *(range(3, max(x.rank, 3) + 1) if channels_last else [3]))
    core.check_rank("the kernel", w, 3)
    if input_channels or input_channel_offset:
        x = _some_channels(x, channels_last, input_channel_offset, input_channels)
    channel_axes = x.shape[2:] if channels_last else x.shape[1:2]
    rows = _channels_first(x) if channels_last else x
    batch, channels, length = rows.shape

    reach = (w.shape[2] - 1) * dilation
    kept = state_length or reach
    if core.exceeds(reach, kept):
        raise InvalidModelError(f"state_length is {state_length}, but the kernel reaches back {reach}")
    is_last = channels_last if state_channels_last < 0 else state_channels_last
    state_shape = (batch, kept, *channel_axes) if is_last else (batch, channels, kept)
    past = latest_state(past_state, state_window, state_shape, x.dtype)
    past = _channels_first(past) if is_last else past

    recent = core.narrow(past, 2, kept - reach, reach)
    y, _ = conv.causal_conv_with_state(rows, w, b, recent, activation=activation, dilation=dilation)
    history = core.concat([past, rows], 2)

    def state_before(steps: int) -> Value:
        state = core.narrow(core.pad_axis(history, 2, steps, 0), 2, length, kept)
        return core.reshape(core.moveaxis(state, 1, 2), state_shape) if is_last else state

    return [
        core.reshape(core.moveaxis(y, 1, 2), x.shape) if channels_last else y,
        windowed(state_before, state_window, length),
        fit_axis(core.moveaxis(rows, 1, 2), 1, state_update_capacity) if state_update_capacity else None,
    ]


def _channels_first(x: Value) -> Value:
    """Turns [batch, sequence, ...] into [batch, channels, sequence], where all other axes are channels."""
    return core.moveaxis(core.reshape(x, (*x.shape[:2], core.product(x.shape[2:]))), 2, 1)


def _some_channels(x: Value, channels_last: int, start: int, count: int) -> Value:
    if not channels_last or x.rank != 3:
        raise InvalidModelError("input_channels and input_channel_offset need channels_last and rank 3")
    size = count or x.shape[2]
    if min(start, count) < 0 or core.exceeds(start + size, x.shape[2]):
        raise ShapeError(f"cannot take {size} channels from channel {start} of {x}")
    return core.narrow(x, 2, start, size)
