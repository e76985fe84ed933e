"""Scaled dot-product attention, which every attention operator is built on.

Queries, keys and values are [batch, heads, sequence, size]. The result is a composite, so a target
may compute it in a form of its own.
"""

from dataclasses import dataclass
from math import inf, sqrt

from onnx2jax import core
from onnx2jax.core import Shape, ShapeError, Size, Value, dtypes


@dataclass(frozen=True)
class Attended:
    """The output of attention, and the stages on the way to it, which are [batch, heads, queries, keys]."""

    output: Value
    scores: Value
    capped: Value
    biased: Value
    probabilities: Value


def divide_evenly(what: str, total: Size, heads: Size) -> Size:
    if core.exceeds(1, heads) or core.differ(total % heads, 0):
        raise ShapeError(f"cannot share {total} {what} evenly among {heads} heads")
    return total // heads


def unpack_heads(name: str, x: Value, heads: int) -> Value:
    """Reshapes [batch, sequence, heads * size] to [batch, sequence, heads, size]."""
    core.check_rank(name, x, 3)
    return core.reshape(x, (*x.shape[:2], heads, divide_evenly(f"channels of {name}", x.shape[2], heads)))


def split_heads(name: str, x: Value, heads: int) -> Value:
    """Turns [batch, sequence, heads * size] into [batch, heads, sequence, size]."""
    return core.transpose(unpack_heads(name, x, heads), (0, 2, 1, 3))


def merge_heads(x: Value) -> Value:
    batch, heads, length, size = x.shape
    return core.reshape(core.transpose(x, (0, 2, 1, 3)), (batch, length, heads * size))


def scale_queries(q: Value, scale: float | None) -> Value:
    """Multiplies the queries by `scale`, or by default by the inverse root of the head size."""
    return _scaled(q, scale, q.shape[-1])


def _scaled(x: Value, scale: float | None, head_size: Size) -> Value:
    if scale is not None:
        return x * scale
    if isinstance(head_size, int):
        return x * (1 / sqrt(max(head_size, 1)))
    return x * core.convert(core.rsqrt(core.constant(head_size, dtypes.at_least_float32(x.dtype))), x.dtype)


def positions(length: Size, axis: int, dtype: dtypes.DType = dtypes.INT64) -> Value:
    """The numbers from 0 to `length` - 1, along one axis of [batch, heads, queries, keys]."""
    return core.along(core.iota(length, dtype), axis, 4)


def restrict(bias: Value | None, allowed: Value) -> Value:
    """`bias`, with -inf where a query may not see a key."""
    return core.where(allowed, core.constant(0, dtypes.FLOAT32) if bias is None else bias, -inf)


def query_key_product(q: Value, k: Value, scale: float | None) -> Value:
    """The scaled scores, as [batch, heads, queries, keys].

    Where query heads share keys, the heads are two axes: [key heads, group].
    """
    core.check_rank("the query", q, 4)
    core.check_shape("the key", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    # There are fewer queries than scores to scale, but in 16 bits they would be rounded once more.
    scales_first = q.dtype not in dtypes.HALF_FLOATS
    q = scale_queries(q, scale) if scales_first else q
    if q.shape[1] != k.shape[1]:
        group = divide_evenly("query heads", q.shape[1], k.shape[1])
        q = core.reshape(q, (q.shape[0], k.shape[1], group, *q.shape[2:]))
    scores = core.dot(q, k, ([q.rank - 1], [3]), ([0, 1], [0, 1]))
    return scores if scales_first else _scaled(scores, scale, q.shape[-1])


def weigh_values(probabilities: Value, v: Value) -> Value:
    """The product of probabilities and values. Its heads are grouped as in `query_key_product`."""
    core.check_shape("the value", v, (*probabilities.shape[:2], probabilities.shape[-1], v.shape[-1]))
    return core.dot(probabilities, v, ([probabilities.rank - 1], [2]), ([0, 1], [0, 1]))


def _grouped_like(bias: Value, shape: Shape, scores: Value) -> Value:
    """Reshapes a bias that broadcasts to `shape` so that it has the head axes of `scores`."""
    sizes = (1,) * (4 - bias.rank) + bias.shape
    if bias.rank > 4 or any(core.is_none_of(have, 1, want) for have, want in zip(sizes, shape, strict=True)):
        raise ShapeError(f"the mask or bias is {bias}, but must broadcast to {list(shape)}")
    if sizes[1] == 1:
        return core.reshape(bias, (sizes[0], *(1,) * (scores.rank - 3), *sizes[2:]))
    bias = core.broadcast_to(bias, core.replaced(sizes, 1, shape[1]))
    return core.reshape(bias, (sizes[0], *scores.shape[1:-2], *sizes[2:]))


def attend(
    q: Value,
    k: Value,
    v: Value,
    bias: Value | None = None,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_dtype: dtypes.DType | None = None,
) -> Attended:
    """softmax(softcap(scale * q @ k.T) + bias) @ v. Consecutive query heads share a head of k and v.

    A query whose bias is -inf for every key gives zeros.
    """
    operands = [q, k, v, *([] if bias is None else [bias])]
    scores = query_key_product(q, k, scale)
    shape = (*q.shape[:3], k.shape[2])
    capped = core.widen(scores)
    if softcap > 0:
        capped = core.tanh(capped / softcap) * softcap
    biased = logits = capped
    sees_a_key = None
    if bias is not None:
        bias = _grouped_like(core.convert(bias, capped.dtype), shape, scores)
        sees_a_key = core.reduce_max(core.not_equal(bias, -inf), -1, keepdims=True)
        biased = capped + core.broadcast_to(bias, scores.shape)
        # Blind rows lose their bias before the softmax, so that no NaN reaches a gradient.
        logits = capped + core.broadcast_to(core.where(sees_a_key, bias, 0), scores.shape)
    probabilities = core.rounded(core.softmax(core.convert(logits, softmax_dtype or logits.dtype), -1))
    output = weigh_values(core.convert(probabilities, v.dtype), v)
    if sees_a_key is not None:
        output, probabilities = (core.where(sees_a_key, x, 0) for x in (output, probabilities))
    output, *stages = (
        core.reshape(core.convert(x, q.dtype), (*shape[:3], x.shape[-1]))
        for x in (output, scores, capped, biased, probabilities)
    )
    return Attended(core.composite(core.Attention(k.shape[2], value_axes=(3,)), output, operands), *stages)
