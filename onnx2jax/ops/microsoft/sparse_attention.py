"""ONNX Runtime's SparseAttention: GroupQueryAttention, in which a block of queries sees only some blocks."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import INT32
from onnx2jax.ops.attention.dot_product import divide_evenly, restrict
from onnx2jax.ops.microsoft.group_query_attention import group_query_attention
from onnx2jax.ops.operands import check_lengths
from onnx2jax.ops.registry import MICROSOFT, operator


@operator("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    sparse_block_size: int,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
) -> list[Value]:
    """Runs GroupQueryAttention with a bias that hides the blocks that are not in a head's layout.

    The cache is a buffer that keeps its size, so the total length is not needed.
    """
    core.check_rank("query", query, 3)
    core.check_rank("past_key", past_key, 4)
    if sparse_block_size < 1:
        raise InvalidModelError(f"sparse_block_size is {sparse_block_size}, but must be positive")
    (batch, queries, _), room = query.shape, past_key.shape[2]
    lengths = core.convert(key_total_sequence_lengths, INT32)
    core.check_shape("key_total_sequence_lengths", lengths, [batch])

    layouts = _dense_layouts(block_row_indices, block_col_indices)
    count, blocks, _ = layouts.shape
    divide_evenly("query heads", num_heads, count)
    lengths = check_lengths("key_total_sequence_lengths", lengths, blocks * sparse_block_size)
    query_at = core.maximum(lengths - queries, 0)[:, None] + core.iota(queries, INT32)
    indices = [
        core.binary("rem", core.iota(num_heads, INT32), count)[:, None, None],
        core.minimum(query_at / sparse_block_size, blocks - 1)[:, None, :, None],
        core.minimum(core.iota(room, INT32) / sparse_block_size, blocks - 1),
    ]
    bias = restrict(None, core.gather(layouts, indices, in_range=True) > 0)
    return group_query_attention(
        query,
        key,
        value,
        past_key,
        past_value,
        lengths - 1,
        core.constant(room, INT32),
        cos_cache,
        sin_cache,
        attention_bias=bias,
        num_heads=num_heads,
        kv_num_heads=kv_num_heads,
        scale=scale,
        do_rotary=do_rotary,
        rotary_interleaved=rotary_interleaved,
    )


def _dense_layouts(row_starts: Value, columns: Value) -> Value:
    """Expands compressed sparse rows to [layouts, blocks, blocks], with 1 for each block that is seen."""
    core.check_rank("block_row_indices", row_starts, 2)
    core.check_shape("block_col_indices", columns, (row_starts.shape[0], *columns.shape[-1:]))
    (count, entries), blocks = columns.shape, row_starts.shape[1] - 1
    ends = row_starts[:, 1:]
    ending = core.scatter(
        core.full(columns.shape, 0, INT32), [ends], core.full(ends.shape, 1, INT32), 1, batch=1, mode="add"
    )
    rows = core.cumulative("sum", ending, 1)  # for the padding it is out of range, so that is dropped
    ones = core.full((count, entries), 1, INT32)
    return core.scatter(
        core.full((count, blocks, blocks), 0, INT32), [rows, core.convert(columns, INT32)], ones, 1, batch=1
    )
