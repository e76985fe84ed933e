"""ONNX Runtime's GroupQueryAttention."""

from collections.abc import Collection

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes
from onnx2jax.ops.attention.dot_product import attend, merge_heads, positions, restrict, split_heads
from onnx2jax.ops.attention.rotary import look_up_angles, rotate
from onnx2jax.ops.microsoft.kv_cache import (
    KeysOrValues,
    Step,
    checked_step,
    full_cache,
    present_length,
    sliding_cache,
)
from onnx2jax.ops.microsoft.quantized_cache import storage_of
from onnx2jax.ops.operands import check_together, fit_axis
from onnx2jax.ops.reductions.normalization import rms_normalization
from onnx2jax.ops.registry import MICROSOFT, Fixed, Static, operator


def _query_key_value(
    query: Value, key: Value | None, value: Value | None, heads: int, kv_heads: int
) -> list[Value]:
    check_together(key=key, value=value)
    if key is None or value is None:
        counts = (heads, kv_heads, kv_heads)
        return core.split(split_heads("query, packed with key and value,", query, sum(counts)), counts, 1)
    return [
        split_heads("query", query, heads),
        split_heads("key", key, kv_heads),
        split_heads("value", value, kv_heads),
    ]


def _per_entry(name: str, counts: Value, batch: Size) -> Value:
    core.check_shape(name, core.flatten(counts), (batch,))
    return core.reshape(counts, (batch, 1, 1, 1))


def _normalized(x: Value, weight: Value | None, epsilon: float | None, shared_epsilon: float) -> Value:
    return x if weight is None else rms_normalization(x, weight, epsilon=epsilon or shared_epsilon)


def _given_positions(position_ids: Value, total: Value, queries: Size) -> Value:
    """Each token's position from `position_ids`. In a first prompt, all count on from its first element."""
    core.check_rank("position_ids", position_ids, 2)
    counted = position_ids[:1, :1] + core.iota(queries, position_ids.dtype)
    return core.where(core.equal(total, queries), counted, position_ids[:, :queries])


def _bias_of_visible(bias: Value, cache: KeysOrValues, sliding: bool) -> Value:
    """The columns of `bias`, which has one for every token so far, that go with the cache's rows."""
    batch, _, rows, _ = cache.visible.shape
    if not sliding:
        return fit_axis(bias, 3, rows)
    columns = core.minimum(cache.first + positions(rows, 3, cache.first.dtype), bias.shape[3] - 1)
    bias = core.broadcast_to(bias, (batch, *bias.shape[1:]))
    return core.gather(bias, [core.reshape(columns, (batch, rows))], 3, batch=1)


def _with_sink(k: Value, v: Value, bias: Value, sink: Value) -> tuple[Value, Value, Value]:
    """Adds a sink: one more key and value, both zero, whose logit takes a share of each head's softmax."""
    is_sink = core.equal(positions(k.shape[2] + 1, 3), k.shape[2])
    logit = core.along(core.convert(sink, bias.dtype), 1, 4)
    k, v = (core.pad_axis(x, 2, 0, 1) for x in (k, v))
    return k, v, core.where(is_sink, logit, core.pad_axis(bias, 3, 0, 1))


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Static,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Fixed | None = None,
    v_scale: Fixed | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    used_outputs: Collection[int] = (0, 1, 2),
) -> list[Value]:
    """Attention with a cache, in which groups of query heads share a head of keys and values.

    `seqlens_k` is each entry's length after the step, less 1. Prompts are padded on the right, and the
    results for padding are unspecified.
    """
    core.check_choice("causal", causal, (0, 1))
    core.check_choice("qk_output", qk_output, (0,) if sliding_window_cache else (0, 1, 2))
    if sliding_window_cache and (local_window_size <= 0 or past_key is None):
        raise InvalidModelError("sliding_window_cache needs past_key and a positive local_window_size")
    if not causal and local_window_size != -1:
        raise InvalidModelError("local_window_size needs causal attention")
    check_together(past_key=past_key, past_value=past_value)
    check_together(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight)
    if attention_bias is not None:
        core.check_rank("attention_bias", attention_bias, 4)

    q, k, v = _query_key_value(query, key, value, num_heads, kv_num_heads)
    q = _normalized(q, q_norm_weight, q_norm_epsilon, qk_norm_epsilon)
    k = _normalized(k, k_norm_weight, k_norm_epsilon, qk_norm_epsilon)
    batch, _, queries, _ = q.shape
    total = core.reshape(total_sequence_length, ())
    after = _per_entry("seqlens_k", seqlens_k, batch) + 1
    if query_seqlens is None:
        step = Step(core.maximum(after - k.shape[2], 0), after, written=k.shape[2])
        first_query = core.maximum(after - queries, 0)
    else:
        valid = _per_entry("query_seqlens", query_seqlens, batch)
        step = Step(after - valid, after, written=valid)
        first_query = step.before
    query_at = first_query + positions(queries, 2, after.dtype)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise InvalidModelError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:  # padding must not run off the tables
            last = core.maximum(after, cos_cache.shape[0]) - 1
            position_ids = core.reshape(core.minimum(query_at, last), (batch, queries))
        elif query_seqlens is None:
            position_ids = _given_positions(position_ids, total, queries)
        cos, sin = look_up_angles(cos_cache, sin_cache, position_ids)
        q, k = (x if x.shape[2] == 0 else rotate(x, cos, sin, rotary_interleaved) for x in (q, k))

    k_storage = storage_of("k", k, k_quant_type, k_scale, kv_cache_bit_width)
    v_storage = storage_of("v", v, v_quant_type, v_scale, kv_cache_bit_width)
    k, v = k_storage.codes_of(k), v_storage.codes_of(v)
    past_key = k[:, :, :0] if past_key is None else k_storage.unpacked(past_key)
    past_value = v[:, :, :0] if past_value is None else v_storage.unpacked(past_value)
    core.check_shape("past_key", past_key, (batch, kv_num_heads, *past_key.shape[2:3], k.shape[3]))
    core.check_shape("past_value", past_value, (*past_key.shape[:3], v.shape[3]))
    if past_key.dtype != k.dtype or past_value.dtype != v.dtype:
        raise ShapeError(
            f"the past cache is {past_key}, but with no quantization it must have the type of {k}"
        )

    pairs = ((past_key, k), (past_value, v))
    score_count = core.read_size(total) if qk_output else 0
    if sliding_window_cache:
        keys, values = (sliding_cache(past, new, step, local_window_size) for past, new in pairs)
    else:
        length = present_length(
            total,
            past_key.shape[2],
            k.shape[2],
            longest=core.reduce_max(after) if query_seqlens is None else None,  # or the total is just a bound
            bias=attention_bias,
            needed=1 in used_outputs or 2 in used_outputs,
        )
        step = checked_step(step, past_key.shape[2], length)
        keys, values = (full_cache(past, new, step, length) for past, new in pairs)

    k, v, bias = k_storage.numbers_of(keys.visible), v_storage.numbers_of(values.visible), attention_bias
    key_at = keys.first + positions(k.shape[2], 3, after.dtype)
    newest = core.minimum(query_at, step.after - 1) if causal else step.after - 1
    allowed = key_at <= newest
    if local_window_size >= 0:
        allowed &= key_at > newest - local_window_size
    if bias is not None:
        bias = _bias_of_visible(bias, keys, bool(sliding_window_cache))
    bias = restrict(bias, allowed)
    if head_sink is not None or smooth_softmax == 1:
        sink = core.constant(0, dtypes.FLOAT32) if head_sink is None else head_sink
        k, v, bias = _with_sink(k, v, bias, sink)
    y = attend(q, k, v, bias, scale=scale or None, softcap=softcap)

    results = [merge_heads(y.output), k_storage.packed(keys.present), v_storage.packed(values.present)]
    if qk_output:
        stage = (y.biased if qk_output == 1 else y.probabilities)[..., : allowed.shape[3]]
        results.append(core.where(allowed, stage, 0)[..., :score_count])
    return results
