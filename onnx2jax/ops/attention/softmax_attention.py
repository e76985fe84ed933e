"""Attention and FlexAttention."""

from math import inf

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes
from onnx2jax.ops.attention.dot_product import (
    attend,
    merge_heads,
    positions,
    query_key_product,
    restrict,
    split_heads,
    weigh_values,
)
from onnx2jax.ops.attributes import as_float_type
from onnx2jax.ops.operands import check_lengths, check_together, fit_axis
from onnx2jax.ops.registry import Subgraph, operator


def _softmax_dtype(code: int | None) -> dtypes.DType | None:
    return None if code is None else as_float_type("softmax_precision", dtypes.from_onnx(code))


def _with_heads(name: str, x: Value, rank: int, heads: int | None) -> Value:
    core.check_rank(name, x, rank)
    if rank == 3:
        if heads is None:
            raise InvalidModelError("inputs of rank 3 need q_num_heads and kv_num_heads")
        return split_heads(name, x, heads)
    if heads is not None:
        core.check_shape(name, x, core.replaced(x.shape, 1, heads))
    return x


def _mask_as_bias(mask: Value, keys: Size) -> Value:
    """A boolean or additive mask as a bias over all `keys`. Those past the mask's end are hidden."""
    bias = restrict(None, mask) if mask.dtype == dtypes.BOOL else core.widen(mask)
    if not mask.rank:
        return bias
    if core.exceeds(mask.shape[-1], keys):
        raise ShapeError(f"attn_mask is {mask}, but there are only {keys} keys")
    return fit_axis(bias, -1, keys, -inf)


def _within_window(bias: Value | None, distance: Value, left: int, right: int) -> Value | None:
    """Hides the keys that are over `left` before or `right` after their query. -1 sets no limit.

    `distance` is a key's position less the query's.
    """
    longest = int(dtypes.finite_range(dtypes.INT32)[1])  # as good as no bound, and fits in 32 bits
    if left >= 0:
        bias = restrict(bias, distance >= -min(left, longest))
    if right >= 0:
        bias = restrict(bias, distance <= min(right, longest))
    return bias


@operator("Attention", since=24)
def attention(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> tuple[Value, ...]:
    core.check_rank("Q", q, 3, 4)
    core.check_choice("qk_matmul_output_mode", qk_matmul_output_mode, range(4))
    check_together(past_key=past_key, past_value=past_value)
    if min(left_window_size, right_window_size) < -1:
        raise InvalidModelError(f"a window size is {min(left_window_size, right_window_size)}, below -1")
    rank = q.rank
    q = _with_heads("Q", q, rank, q_num_heads)
    k, v = _with_heads("K", k, rank, kv_num_heads), _with_heads("V", v, rank, kv_num_heads)

    query_at = positions(q.shape[2], 2)
    if past_key is not None and past_value is not None:
        if nonpad_kv_seqlen is not None:
            raise InvalidModelError("nonpad_kv_seqlen cannot be used with past_key and past_value")
        k, v = core.concat([past_key, k], 2), core.concat([past_value, v], 2)
        query_at += past_key.shape[2]
    key_at = positions(k.shape[2], 3)
    bias = None if attn_mask is None else _mask_as_bias(attn_mask, k.shape[2])
    if nonpad_kv_seqlen is not None:
        core.check_shape("nonpad_kv_seqlen", nonpad_kv_seqlen, q.shape[:1])
        valid = core.along(check_lengths("nonpad_kv_seqlen", nonpad_kv_seqlen, k.shape[2]), 0, 4)
        query_at += valid - q.shape[2]
        bias = restrict(bias, key_at < valid)
    bias = _within_window(bias, key_at - query_at, left_window_size, 0 if is_causal else right_window_size)

    # Probabilities take the values' type, and float16 has too little range for those of a long sequence.
    values = core.widen(v) if v.dtype == dtypes.FLOAT16 else v
    y = attend(
        q, k, values, bias, scale=scale, softcap=softcap, softmax_dtype=_softmax_dtype(softmax_precision)
    )
    stage = (y.scores, y.capped, y.biased, y.probabilities)[qk_matmul_output_mode]
    return merge_heads(y.output) if rank == 3 else y.output, k, v, stage


@operator("Attention", since=23)
def attention_23(
    q: Value,
    k: Value,
    v: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
) -> tuple[Value, ...]:
    """Before opset 24, the mask broadcasts along the keys instead of being padded."""
    core.check_rank("K", k, 3, 4)
    if attn_mask is not None:
        keys = k.shape[-2]
        if past_key is not None:
            core.check_rank("past_key", past_key, 4)
            keys += past_key.shape[2]
        attn_mask = core.broadcast_to(attn_mask, (*attn_mask.shape[:-1], keys))
    return attention(
        q,
        k,
        v,
        attn_mask,
        past_key,
        past_value,
        is_causal=is_causal,
        q_num_heads=q_num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        softcap=softcap,
        softmax_precision=softmax_precision,
        qk_matmul_output_mode=qk_matmul_output_mode,
    )


def _modified(name: str, modifier: Subgraph | None, x: Value, heads: Size) -> Value:
    """Applies a `score_mod` or `prob_mod` subgraph. It sees one axis of heads, even if they are grouped."""
    if modifier is None:
        return x
    given = core.reshape(x, (x.shape[0], heads, *x.shape[-2:]))
    match modifier(given):
        case [Value() as y] if y.dtype == x.dtype:
            core.check_shape(f"the result of {name}", y, given.shape)
            return core.reshape(y, x.shape)
        case results:
            raise ShapeError(f"{name} must return one {given}, not {results}")


@operator("FlexAttention", domain="ai.onnx.preview")
def flex_attention(
    q: Value,
    k: Value,
    v: Value,
    *,
    scale: float | None = None,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
    softmax_precision: int | None = None,
) -> Value:
    dtype = _softmax_dtype(softmax_precision) or dtypes.at_least_float32(q.dtype)
    scores = core.convert(query_key_product(q, k, scale), dtype)
    probabilities = core.softmax(_modified("score_mod", score_mod, scores, q.shape[1]), -1)
    y = weigh_values(_modified("prob_mod", prob_mod, probabilities, q.shape[1]), core.convert(v, dtype))
    return core.reshape(core.convert(y, q.dtype), (*q.shape[:3], v.shape[3]))
