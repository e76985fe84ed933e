"""ONNX Runtime's LinearAttention, which shares heads more freely than the standard one, and its gates."""

from onnx2jax import core
from onnx2jax.core import ShapeError, Size, Value
from onnx2jax.ops.attention.dot_product import scale_queries, unpack_heads
from onnx2jax.ops.attention.linear_attention import attend_linearly, check_gates, gates_of, repeat_heads
from onnx2jax.ops.elementwise.activation import softplus
from onnx2jax.ops.microsoft.state_window import latest_state, windowed
from onnx2jax.ops.registry import MICROSOFT, operator


@operator("LinearAttention", domain=MICROSOFT)
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past_state: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    state_window: int = 0,
    update_rule: str = "gated_delta",
) -> list[Value]:
    """Linear attention whose state has `kv_num_heads` heads. The queries or the keys may have fewer.

    `chunk_size` is a tuning hint, and changes no result.
    """
    takes = gates_of(update_rule)
    decay, beta = decay if "decay" in takes else None, beta if "beta" in takes else None
    check_gates(update_rule, decay=decay, beta=beta)
    q = scale_queries(unpack_heads("query", core.widen(query), q_num_heads), scale or None)
    v = unpack_heads("value", core.widen(value), kv_num_heads)
    (batch, length, _, key_size), value_size = q.shape, v.shape[3]
    core.check_shape("value", value, (batch, length, kv_num_heads * value_size))
    core.check_rank("key", key, 3)
    key_heads = _key_heads(key, key_size, kv_num_heads)
    core.check_shape("key", key, (batch, length, key_heads * key_size))
    k = repeat_heads(unpack_heads("key", core.widen(key), key_heads), kv_num_heads)
    q = repeat_heads(q, max(q_num_heads, kv_num_heads))

    past = latest_state(past_state, state_window, (batch, kv_num_heads, key_size, value_size), query.dtype)
    y, *states = attend_linearly(q, k, v, past, decay, beta, latest=max(state_window, 1))
    return [core.convert(y, query.dtype), windowed(states.__getitem__, state_window, length)]


def _key_heads(key: Value, size: Size, state_heads: int) -> int:
    for heads in range(state_heads, 0, -1):
        if state_heads % heads == 0 and not core.differ(key.shape[2], heads * size):
            return heads
    raise ShapeError(f"key is {key}, but must have heads of size {size} whose number divides {state_heads}")


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> tuple[Value, Value | None]:
    if a.rank == 0:
        raise ShapeError(f"a is {a}, but must have an axis of heads")
    core.check_shape("dt_bias", dt_bias, a.shape[-1:])
    core.check_shape("decay_scale", decay_scale, a.shape[-1:])
    wide = core.widen(a)
    decay = core.convert(decay_scale, wide.dtype) * softplus(wide + core.convert(dt_bias, wide.dtype))
    if b is not None:
        core.check_shape("b", b, a.shape)
    return core.convert(decay, a.dtype), None if b is None else core.convert(
        core.sigmoid(core.widen(b)), b.dtype
    )
