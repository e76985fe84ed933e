"""ONNX Runtime's Attention, which includes the input projection, and MultiHeadAttention."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, UnsupportedError, Value, dtypes
from onnx2jax.ops.attention.dot_product import (
    Attended,
    attend,
    merge_heads,
    positions,
    restrict,
    split_heads,
)
from onnx2jax.ops.operands import check_lengths, check_together, fit_axis
from onnx2jax.ops.registry import MICROSOFT, Static, operator


@dataclass(frozen=True)
class _KeysAndValues:
    """All keys and values of a step, of which the first `past` came before it.

    If they are in a buffer of fixed size, `used` is how many of its rows hold tokens.
    """

    key: Value
    value: Value
    past: Value
    used: Value | None = None


def _extend_cache(
    k: Value, v: Value, past_key: Value | None, past_value: Value | None, past_length: Value | None
) -> _KeysAndValues:
    """Appends the new keys and values to the past ones.

    With `past_length` the past is a buffer of fixed size, which must have room for the new rows.
    """
    check_together(past_key=past_key, past_value=past_value)
    if past_key is None or past_value is None:
        return _KeysAndValues(k, v, core.constant(0, dtypes.INT32))
    if past_length is None:
        k, v = core.concat([past_key, k], 2), core.concat([past_value, v], 2)
        return _KeysAndValues(k, v, core.constant(past_key.shape[2], dtypes.INT32))
    core.check_rank("the past key", past_key, 4)
    start = core.convert(core.reshape(past_length, ()), dtypes.INT32)
    start = check_lengths("past_sequence_length", start, past_key.shape[2] - k.shape[2])
    used = start + k.shape[2]
    k, v = (core.dynamic_update(buffer, 2, start, new) for buffer, new in ((past_key, k), (past_value, v)))
    return _KeysAndValues(k, v, start, used)


def _unpadded_range(index: Value, batch: Size, keys: Size) -> Value:
    """Which keys are not padding, from a mask that holds each entry's end.

    If it has 2 * batch elements, each entry's start follows the ends.
    """
    count = index.shape[0]
    if core.is_none_of(count, batch, 2 * batch, 3 * batch + 2):
        raise ShapeError(f"the mask is {index}, but needs {batch}, {2 * batch} or {3 * batch + 2} elements")
    both = fit_axis(index, 0, 2 * batch)
    ends, starts = (core.along(x, 0, 4) for x in core.split(both, (batch, batch), 0))
    starts = core.where(core.equal(core.constant(count), 2 * batch), starts, 0)
    key_at = positions(keys, 3, index.dtype)
    return (starts <= key_at) & (key_at < ends)


def _over_keys(x: Value, cache: _KeysAndValues) -> Value:
    """A mask or a bias, fitted to the number of keys. It need not cover the unused part of a buffer."""
    return x if cache.used is None else fit_axis(x, -1, cache.key.shape[2])


def _unpadded(mask: Value, q: Value, cache: _KeysAndValues) -> Value:
    """Which keys are not padding, from any of the forms of mask."""
    core.check_rank("the mask", mask, 1, 2, 3, 4)
    keys = cache.key.shape[2]
    if mask.rank == 1:
        return _unpadded_range(mask, q.shape[0], keys)
    if mask.rank == 4:  # one square mask, for the longest sequence
        return core.narrow(core.dynamic_slice(mask, 2, cache.past, q.shape[2]), 3, 0, keys) > 0
    return core.unsqueeze(_over_keys(mask, cache), (1, 2) if mask.rank == 2 else 1) > 0


def _attend_to_cache(
    q: Value,
    cache: _KeysAndValues,
    mask: Value | None,
    attention_bias: Value | None,
    *,
    unidirectional: int,
    mask_filter_value: float,
    scale: float,
) -> Attended:
    """Attention to all keys and values, with the mask, the causal rule and the bias applied.

    Masks are finite penalties here, so a query that sees only padding still attends to it.
    """
    queries, key_at = q.shape[2], positions(cache.key.shape[2], 3, dtypes.INT32)
    bias, zero = None, core.constant(0, dtypes.FLOAT32)
    if mask is not None:
        bias = core.where(_unpadded(mask, q, cache), zero, mask_filter_value)
    if unidirectional and queries != 1:
        query_at = positions(queries, 2, dtypes.INT32)
        # The last query sees every key, even if there are more new keys than queries.
        seen = (key_at <= query_at + cache.past) | core.equal(query_at, queries - 1)
        bias = core.where(seen, zero if bias is None else bias, dtypes.finite_range(dtypes.FLOAT32)[0])
    if attention_bias is not None:
        core.check_rank("attention_bias", attention_bias, 4)
        added = core.widen(_over_keys(attention_bias, cache))
        bias = added if bias is None else added + core.convert(bias, added.dtype)
    k, v = cache.key, cache.value
    if cache.used is not None:
        bias = restrict(bias, key_at < cache.used)
        k, v = (core.where(positions(k.shape[2], 2, dtypes.INT32) < cache.used, x, 0) for x in (k, v))
    return attend(q, k, v, bias, scale=scale or None)


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    output_count: int = 1,
) -> list[Value]:
    if do_rotary:
        raise UnsupportedError("do_rotary is not supported: export with RotaryEmbedding nodes instead")
    if past_present_share_buffer and past is not None and past_sequence_length is None:
        raise InvalidModelError("past_present_share_buffer needs past_sequence_length")
    core.check_rank("weights", weights, 2)
    sizes: Sequence[Size] = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    core.check_choice("the length of qkv_hidden_sizes", len(sizes), [3])
    projected = [x @ part for part in core.split(weights, sizes, 1)]
    q, k, v = (split_heads("the projected input", y, num_heads) for y in _biased(projected, bias))
    if mask_index is not None and mask_index.shape[1:] == (1,):  # the same penalty for every key
        mask_index = None
    if mask_index is not None and mask_index.rank == 1:
        mask_index = core.check(mask_index, mask_index >= 0, "mask_index holds {}, but must not be negative")
    past_key = past_value = None
    if past is not None:
        core.check_shape("past", past, (2, *k.shape[:2], *past.shape[3:4], k.shape[3]))
        past_key, past_value = past[0], past[1]
    cache = _extend_cache(
        k, v, past_key, past_value, past_sequence_length if past_present_share_buffer else None
    )
    y = _attend_to_cache(
        q,
        cache,
        mask_index,
        attention_bias,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    return [merge_heads(y.output), *([core.stack([cache.key, cache.value])] if output_count > 1 else [])]


def _biased(projections: Sequence[Value], bias: Value | None) -> list[Value]:
    """Adds to the query, the key and the value their biases, which `bias` holds end to end."""
    if bias is None:
        return list(projections)
    core.check_rank("bias", bias, 1)
    parts = core.split(bias, [x.shape[-1] for x in projections], 0)
    return [x + part for x, part in zip(projections, parts, strict=True)]


def _unpacked(name: str, x: Value, heads: int, count: int) -> list[Value]:
    """Splits [batch, sequence, heads, count, size] into `count` of [batch, sequence, heads * size]."""
    core.check_rank(name, x, 5)
    core.check_shape(name, x, (*x.shape[:2], heads, count, x.shape[4]))
    return [core.reshape(x[:, :, :, i], (*x.shape[:2], heads * x.shape[4])) for i in range(count)]


def _query_key_value(
    query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int
) -> list[Value]:
    if key is None:
        if value is not None:
            raise InvalidModelError("value cannot be given without key")
        projections = _unpacked("query, packed with key and value,", query, heads, 3)
    elif value is None:
        projections = [query, *_unpacked("key, packed with value,", key, heads, 2)]
    elif key.rank == 4:  # cached by an earlier step, which has added their biases
        core.check_rank("query", query, 3)
        query = query if bias is None else query + bias[: query.shape[2]]
        return [split_heads("query", query, heads), key, value]
    else:
        projections = [query, key, value]
    names = ("query", "key", "value")
    return [split_heads(name, x, heads) for name, x in zip(names, _biased(projections, bias), strict=True)]


def _follow_beams(cache: _KeysAndValues, indirection: Value) -> _KeysAndValues:
    """Takes each past token from the beam that `indirection`, [batch, beams, capacity], names."""
    if cache.used is None:
        raise InvalidModelError("cache_indirection needs past_key, past_value and past_sequence_length")
    rows, _, capacity, _ = cache.key.shape
    core.check_shape("cache_indirection", indirection, (*indirection.shape[:2], capacity))
    beams = indirection.shape[1]
    own, token = core.iota(rows, dtypes.INT32)[:, None], core.iota(capacity, dtypes.INT32)
    beam = core.convert(core.reshape(indirection, (rows, capacity)), dtypes.INT32)
    beam = core.check_index(core.where(token < cache.past, beam, 0), beams, "beam")
    source = core.where(token < cache.past, own / beams * beams + beam, own)
    k, v = (
        core.moveaxis(core.gather(core.moveaxis(x, 2, 1), [source, token]), 1, 2)
        for x in (cache.key, cache.value)
    )
    return _KeysAndValues(k, v, cache.past, cache.used)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Static | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    scale: float = 0.0,
    output_count: int = 1,
) -> tuple[Value, ...]:
    q, k, v = _query_key_value(query, key, value, bias, num_heads)
    cache = _extend_cache(k, v, past_key, past_value, past_sequence_length)
    seen = cache if cache_indirection is None else _follow_beams(cache, cache_indirection)
    y = _attend_to_cache(
        q,
        seen,
        key_padding_mask,
        attention_bias,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    qk = y.biased
    if output_count > 3 and cache.used is not None:
        qk = core.narrow(qk, 3, 0, core.read_size(cache.used))
    return merge_heads(y.output), cache.key, cache.value, qk
