"""Rotary position embeddings."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Value
from onnx2jax.ops.attention.dot_product import unpack_heads
from onnx2jax.ops.registry import operator


def look_up_angles(cos_cache: Value, sin_cache: Value, position_ids: Value) -> tuple[Value, Value]:
    """The rows of both tables at `position_ids`."""
    core.check_rank("cos_cache", cos_cache, 2)
    core.check_rank("position_ids", position_ids, 2)
    position_ids = core.check_index(position_ids, cos_cache.shape[0], "position")
    return core.gather(cos_cache, [position_ids]), core.gather(sin_cache, [position_ids])


def rotate(x: Value, cos: Value, sin: Value, interleaved: int, head_axis: int = 1) -> Value:
    """Turn the leading pairs of each head's channels by angles of shape [batch, sequence, pairs].

    A pair is two neighbours if `interleaved`, and otherwise a channel from each half.
    """
    core.check_rank("the cosine of each token", cos, 3)
    core.check_shape("the sine of each token", sin, cos.shape)
    leading, size, pairs = x.shape[:3], x.shape[3], cos.shape[2]
    if core.exceeds(2 * pairs, size):
        raise ShapeError(f"cannot rotate {2 * pairs} channels of a head that has {size}")
    cos, sin = (core.broadcast_to(core.unsqueeze(t, head_axis), (*leading, pairs)) for t in (cos, sin))
    second, step = (1, 2) if interleaved else (pairs, 1)
    a, b = (core.narrow(x, 3, start, pairs, step) for start in (0, second))
    parts = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        parts = [core.reshape(core.stack(parts, 4), (*leading, 2 * pairs))]
    if size != 2 * pairs:
        parts.append(core.narrow(x, 3, 2 * pairs, size - 2 * pairs))
    return core.concat(parts, 3)


@operator("RotaryEmbedding", since=23)
def rotary_embedding(
    x: Value,
    cos_cache: Value,
    sin_cache: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    core.check_rank("X", x, 3, 4)
    if x.rank == 3 and num_heads <= 0:
        raise InvalidModelError("an input of rank 3 needs num_heads")
    heads = unpack_heads("X", x, num_heads) if x.rank == 3 else x
    cos, sin = cos_cache, sin_cache
    if position_ids is not None:
        cos, sin = look_up_angles(cos, sin, position_ids)
    core.check_rank("cos_cache, without position_ids,", cos, 3)
    rotated = rotary_embedding_dim or heads.shape[3]
    if core.differ(2 * cos.shape[2], rotated):
        raise ShapeError(
            f"cos_cache is {cos_cache}, but must have a column for every 2 of {rotated} channels"
        )
    return core.reshape(rotate(heads, cos, sin, interleaved, head_axis=2 if x.rank == 3 else 1), x.shape)
