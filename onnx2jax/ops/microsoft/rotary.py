"""ONNX Runtime's RotaryEmbedding."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Value
from onnx2jax.ops.attention import rotary
from onnx2jax.ops.registry import MICROSOFT, operator


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    """A lone position is the first token's. `is_packed_batching` and `scale` change no result."""
    core.check_rank("input", x, 3, 4)
    core.check_rank("cos_cache", cos_cache, 2)
    if position_ids.rank < 2:
        position_ids = core.reshape(position_ids, (1, 1)) + core.iota(x.shape[-2], position_ids.dtype)
    if x.rank == 4 or num_heads:
        return rotary.rotary_embedding(
            x,
            cos_cache,
            sin_cache,
            position_ids,
            interleaved=interleaved,
            num_heads=num_heads,
            rotary_embedding_dim=rotary_embedding_dim,
        )
    if rotary_embedding_dim:
        raise InvalidModelError("rotary_embedding_dim needs num_heads")
    size = 2 * cos_cache.shape[1]
    if size == 0 or core.differ(x.shape[2] % size, 0):
        raise ShapeError(f"cos_cache is for heads of size {size}, which do not divide {x}")
    heads = core.reshape(x, (*x.shape[:2], x.shape[2] // size, size))
    cos, sin = rotary.look_up_angles(cos_cache, sin_cache, position_ids)
    return core.reshape(rotary.rotate(heads, cos, sin, interleaved, head_axis=2), x.shape)
