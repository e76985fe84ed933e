"""ONNX Runtime's RotaryEmbedding, and its variant with a position in time, height and width."""

from collections.abc import Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.ops.attention import rotary
from onnx2jax.ops.attributes import as_indices, check_length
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
    """Rotates pairs of channels by the angles at each token's position.

    If one position is given, it is the first token's. `is_packed_batching` and `scale` change no result.
    """
    core.check_rank("input", x, 3, 4)
    core.check_rank("cos_cache", cos_cache, 2)
    if position_ids.rank < 2:
        position_ids = core.reshape(position_ids, (1, 1)) + core.iota(x.shape[-2], position_ids.dtype)
    if rotary_embedding_dim and (x.rank == 4 or num_heads > 0):
        head = x.shape[3] if x.rank == 4 else x.shape[2] // num_heads
        cos_cache, sin_cache = (
            _narrowed(table, head, rotary_embedding_dim) for table in (cos_cache, sin_cache)
        )
    cos, sin = rotary.look_up_angles(cos_cache, sin_cache, position_ids)
    return _rotated(x, cos, sin, interleaved, num_heads, rotary_embedding_dim)


def _narrowed(table: Value, head: Size, rotated: int) -> Value:
    """A table with a column for every 2 channels of the `head`, as one for just the `rotated` channels.

    ONNX Runtime does not drop columns. It reads the table's elements in order, as rows of the narrower width.
    """
    core.check_rank("a table of angles", table, 2)
    (rows, columns), pairs = table.shape, rotated // 2
    if not 0 < pairs < columns or core.differ(columns, head // 2):
        return table
    return core.reshape(core.narrow(core.flatten(table), 0, 0, rows * pairs), (rows, pairs))


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: int = 0,
    mrope_layout: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """RotaryEmbedding in which each pair of channels turns by one of a token's three positions.

    `is_packed_batching` changes no result.
    """
    core.check_rank("input", x, 3, 4)
    core.check_rank("cos_cache", cos_cache, 2)
    core.check_shape("position_ids", position_ids, (3, x.shape[0], x.shape[-2]))
    check_length("mrope_section", as_indices("mrope_section", mrope_section), 3)
    if core.differ(sum(mrope_section), cos_cache.shape[1]):
        raise ShapeError(
            f"mrope_section is {list(mrope_section)}, but must sum to the columns of {cos_cache}"
        )
    streams = _streams(mrope_section, mrope_layout)
    cos, sin = rotary.look_up_angles(cos_cache, sin_cache, position_ids[0])
    for stream in (1, 2):
        others = rotary.look_up_angles(cos_cache, sin_cache, position_ids[stream])
        is_own = core.constant(streams == stream)
        cos, sin = core.where(is_own, others[0], cos), core.where(is_own, others[1], sin)
    return _rotated(x, cos * scale, sin * scale, interleaved, num_heads, rotary_embedding_dim)


def _streams(sections: Sequence[int], layout: int) -> Array:
    """Which of the three positions each pair of channels follows."""
    core.check_choice("mrope_layout", layout, (0, 1))
    if layout == 0:
        return np.repeat(np.arange(3), sections)
    turn, stream = np.divmod(np.arange(sum(sections)), 3)
    return np.where(turn < np.array(sections)[stream], stream, 0)


def _rotated(x: Value, cos: Value, sin: Value, interleaved: int, num_heads: int, channels: int) -> Value:
    """Rotates `x` by each token's angles. Without `num_heads`, their number tells the size of a head."""
    if x.rank == 4 or num_heads:
        return rotary.rotary_embedding(
            x, cos, sin, interleaved=interleaved, num_heads=num_heads, rotary_embedding_dim=channels
        )
    if channels:
        raise InvalidModelError("rotary_embedding_dim needs num_heads")
    size = 2 * cos.shape[2]
    if size == 0 or core.differ(x.shape[2] % size, 0):
        raise ShapeError(f"cos_cache is for heads of size {size}, which do not divide {x}")
    heads = core.reshape(x, (*x.shape[:2], x.shape[2] // size, size))
    return core.reshape(rotary.rotate(heads, cos, sin, interleaved, head_axis=2), x.shape)
