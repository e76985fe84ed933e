"""BERT's embeddings, summed and normalised, from tables of floats or of 8-bit codes."""

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Value, dtypes
from onnx2jax.ops.microsoft.normalization import like, wide_sum
from onnx2jax.ops.operands import check_together, scalar
from onnx2jax.ops.quantization.quantize import dequantize
from onnx2jax.ops.reductions.normalization import layer_normalization
from onnx2jax.ops.registry import MICROSOFT, Fixed, operator


def _embed(name: str, table: Value, ids: Value) -> Value:
    core.check_rank(name, table, 2)
    return core.gather(table, [core.check_index(ids, table.shape[0], f"the {name} index")])


def _embeddings(
    input_ids: Value,
    segment_ids: Value | None,
    position_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
) -> tuple[Value, Value, Value | None]:
    """Looks up each token in the tables of words, positions and segments."""
    core.check_rank("input_ids", input_ids, 2)
    check_together(segment_ids=segment_ids, segment_embedding=segments)
    if position_ids is None:
        if core.exceeds(length := input_ids.shape[1], places.shape[0]):
            raise ShapeError(f"{length} tokens are too many for the position_embedding {places}")
        position_ids = core.iota(length)
    return (
        _embed("word_embedding", words, input_ids),
        _embed("position_embedding", places, position_ids),
        None
        if segments is None or segment_ids is None
        else _embed("segment_embedding", segments, segment_ids),
    )


def _mask_counts(mask: Value | None, input_ids: Value) -> Value:
    if mask is None:
        return core.full(input_ids.shape[:1], 0, dtypes.INT32)
    core.check_shape("mask", mask, input_ids.shape)
    return core.reduce_sum(core.convert(core.equal(mask, 1), dtypes.INT32), 1)


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    """Sums and normalises each token's embeddings. The second output counts the ones in each row of `mask`.

    `mask_index_type` changes no result.
    """
    terms = _embeddings(
        input_ids, segment_ids, position_ids, word_embedding, position_embedding, segment_embedding
    )
    total = wide_sum(*terms)
    y = layer_normalization(total, like(total, gamma), like(total, beta), epsilon=epsilon)[0]
    return like(word_embedding, y), _mask_counts(mask, input_ids), like(word_embedding, total)


def _dequantized(name: str, codes: Value, scale: Value | None, zero: Value | None) -> Value:
    if scale is None:
        raise InvalidModelError(f"{name} needs a scale")
    return dequantize(codes, scalar(f"the scale of {name}", scale), zero)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Fixed,
    position_scale: Fixed,
    segment_scale: Fixed | None,
    gamma_scale: Fixed,
    beta_scale: Fixed,
    word_zero: Fixed,
    position_zero: Fixed,
    segment_zero: Fixed | None,
    gamma_zero: Fixed,
    beta_zero: Fixed,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value]:
    """EmbedLayerNormalization with 8-bit weights. Only the rows that are looked up are dequantized."""
    words, places, segments = _embeddings(
        input_ids, segment_ids, None, word_embedding, position_embedding, segment_embedding
    )
    words = _dequantized("word_embedding", words, word_scale, word_zero)
    if segments is not None:
        segments = _dequantized("segment_embedding", segments, segment_scale, segment_zero)
    total = wide_sum(
        words, _dequantized("position_embedding", places, position_scale, position_zero), segments
    )
    gamma = _dequantized("gamma", gamma, gamma_scale, gamma_zero)
    beta = _dequantized("beta", beta, beta_scale, beta_zero)
    y = layer_normalization(total, like(total, gamma), like(total, beta), epsilon=epsilon)[0]
    return like(word_scale, y), _mask_counts(mask, input_ids)
