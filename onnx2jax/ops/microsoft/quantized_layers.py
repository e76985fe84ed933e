"""Attention and LSTM whose matrix products are quantized. All else in them is float."""

from typing import Unpack

from onnx2jax import core
from onnx2jax.core import UnsupportedError, Value
from onnx2jax.ops.microsoft.attention import multi_head_attention
from onnx2jax.ops.microsoft.integer_products import dynamic_quantize_matmul, matmul_integer_to_float
from onnx2jax.ops.registry import MICROSOFT, Fixed, operator
from onnx2jax.ops.series.recurrent import Layer, Product, RecurrentAttributes, run_lstm


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Fixed,
    weight_scale: Fixed,
    mask_index: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
) -> tuple[Value, Value]:
    if do_rotary or past_present_share_buffer:
        raise UnsupportedError("do_rotary and past_present_share_buffer are not supported")
    projected = matmul_integer_to_float(x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    q, k, v = core.split(projected, [projected.shape[-1] // 3] * 3, -1)
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    y, key, value, *_ = multi_head_attention(
        q,
        k,
        v,
        key_padding_mask=mask_index,
        past_key=past_key,
        past_value=past_value,
        num_heads=num_heads,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    return y, core.stack([key, value])


@operator("DynamicQuantizeLSTM", domain=MICROSOFT)
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    sequence_lens: Value | None,
    initial_h: Value | None,
    initial_c: Value | None,
    p: Value | None,
    w_scale: Fixed,
    w_zero: Value,
    r_scale: Fixed,
    r_zero: Value,
    *,
    input_forget: int = 0,
    **attributes: Unpack[RecurrentAttributes],
) -> list[Value]:
    """LSTM with quantized weights, which are the transposes of LSTM's W and R.

    X is quantized as a whole, and the hidden state at each step.
    """
    core.check_rank("X", x, 3)
    core.check_rank("R", r, 3)
    size = attributes.get("hidden_size", r.shape[1])
    layer = Layer(attributes, size)
    core.check_shape("W", w, (layer.directions, x.shape[2], 4 * size))
    core.check_shape("R", r, (layer.directions, size, 4 * size))
    project, recur = _times(w, w_scale, w_zero), _times(r, r_scale, r_zero)
    return run_lstm(
        layer, x, project, recur, b, sequence_lens, initial_h, initial_c, p, input_forget=input_forget
    )


def _times(matrices: Value, scales: Value, zeros: Value) -> Product:
    return lambda x, d: dynamic_quantize_matmul(x, matrices[d], scales[d], zeros[d])
