"""Biases on attention scores that depend on how far a key is from its query, as in T5."""

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, UnsupportedError, Value
from onnx2jax.core.dtypes import FLOAT32, INT32, Array
from onnx2jax.ops.attention.dot_product import split_heads
from onnx2jax.ops.registry import MICROSOFT, Count, operator


@operator("RelativePositionBias", domain=MICROSOFT)
def relative_position_bias(
    bias_table: Value, query_length: Count, key_length: Count, *, max_distance: int, is_bidirectional: int = 0
) -> Value:
    """Each head's bias for each query and key, looked up by the bucket of their distance.

    The table is declared as [buckets, heads], but stored a head at a time.
    """
    core.check_rank("bias_table", bias_table, 2)
    if core.differ(query_length, key_length):
        raise ShapeError(f"query_length is {query_length}, but must equal key_length, {key_length}")
    buckets, heads = int(bias_table.shape[0]), bias_table.shape[1]
    one_way = buckets // 2 if is_bidirectional else buckets
    ahead = core.iota(query_length, INT32) - core.iota(query_length, INT32)[:, None]
    distance = abs(ahead) if is_bidirectional else core.maximum(-ahead, 0)
    starts = core.constant(_bucket_starts(one_way, max_distance), INT32)
    bucket = core.reduce_sum(core.convert(distance[..., None] >= starts, INT32), 2)
    if is_bidirectional:
        bucket = core.where(ahead > 0, bucket + one_way, bucket)
    return core.gather(core.reshape(bias_table, (1, heads, buckets)), [bucket], 2, in_range=True)


def _bucket_starts(buckets: int, max_distance: int) -> Array:
    """The least distance in each bucket but the first. Half of them hold one distance, and the rest grow.

    A logarithm at run time would put a distance on a boundary into different buckets on different devices.
    """
    exact = buckets // 2
    if not 0 < exact < max_distance < 2**31:
        raise InvalidModelError(f"cannot spread {buckets} buckets up to a max_distance of {max_distance}")
    steps = np.arange(buckets - exact)
    near = np.round(exact * (max_distance / exact) ** (steps / len(steps)))
    reached = np.log(near.astype(FLOAT32) / exact) / np.log(np.float32(max_distance / exact)) * len(steps)
    return np.concatenate([np.arange(1, exact), near + (reached < steps)])


@operator("GatedRelativePositionBias", domain=MICROSOFT)
def gated_relative_position_bias(
    query: Value,
    query_bias: Value,
    rel_pos: Value,
    weight: Value,
    bias: Value,
    eco_a: Value,
    token_offset: Value | None = None,
    *,
    num_heads: int,
) -> Value:
    if token_offset is not None:
        raise UnsupportedError("token_offset is not supported: export the model without packing its tokens")
    core.check_shape("query_bias", query_bias, query.shape[-1:])
    q = split_heads("query_layer", query + query_bias, num_heads)
    batch, _, length, size = q.shape
    core.check_rank("bias", bias, 1)
    half = bias.shape[0] // 2
    core.check_shape("weight", weight, (size, 2 * half))
    core.check_shape("bias", bias, [2 * half])
    core.check_shape("rel_pos", rel_pos, (1, num_heads, length, length))
    core.check_shape("eco_a", eco_a, (1, num_heads, 1, 1))
    halves = core.reshape(q @ weight + bias, (batch, num_heads, length, 2, half))
    gates = core.sigmoid(core.reduce_sum(halves, 4))
    return (gates[..., :1] * (gates[..., 1:] * eco_a - 1) + 2) * rel_pos
