"""ONNX Runtime's normalisations, most of them fused with the sum that comes before."""

from onnx2jax import core
from onnx2jax.core import ShapeError, Value, dtypes
from onnx2jax.ops.elementwise.activation import swish
from onnx2jax.ops.operands import check_together
from onnx2jax.ops.reductions.normalization import group_normalization, layer_normalization, rms_normalization
from onnx2jax.ops.registry import MICROSOFT, operator


def _sum(x: Value, *terms: Value | None) -> Value:
    """In at least float32, and in the shape of `x`."""
    total = core.widen(x)
    for term in terms:
        if term is not None:
            total += core.broadcast_to(core.convert(term, total.dtype), x.shape)
    return total


def _like(x: Value, weight: Value) -> Value:
    return core.convert(weight, x.dtype)


@operator("SimplifiedLayerNormalization")
@operator("SimplifiedLayerNormalization", domain=MICROSOFT)
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Value, Value]:
    """RMSNormalization, with the inverse root as a second output."""
    wide = core.widen(x)
    axes = range(core.normalize_axis(axis, x.rank), x.rank)
    inverse_root = core.rsqrt(core.reduce_mean(wide * wide, axes, keepdims=True) + epsilon)
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    return y, core.convert(inverse_root, dtypes.from_onnx(stash_type))


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = _sum(x, skip, bias)
    shift = None if beta is None else _like(total, beta)
    y, mean, inverse_root = layer_normalization(total, _like(total, gamma), shift, epsilon=epsilon)
    return _like(x, y), mean, inverse_root, _like(x, total)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """No mean is taken away, so the output for it is zero."""
    total = _sum(x, skip, bias)
    y, inverse_root = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return _like(x, y), core.full(inverse_root.shape, 0, inverse_root.dtype), inverse_root, _like(x, total)


def _embed(name: str, table: Value, ids: Value) -> Value:
    core.check_rank(name, table, 2)
    return core.gather(table, [ids])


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
    """The second output counts the ones in each row of `mask`. `mask_index_type` changes no result."""
    core.check_rank("input_ids", input_ids, 2)
    check_together(segment_ids=segment_ids, segment_embedding=segment_embedding)
    batch, length = input_ids.shape
    if position_ids is None:
        if core.at_most(length, position_embedding.shape[0]) is False:
            raise ShapeError(f"{length} tokens are too many for the position_embedding {position_embedding}")
        position_ids = core.iota(length)
    terms = [_embed("position_embedding", position_embedding, position_ids)]
    if segment_ids is not None and segment_embedding is not None:
        terms.append(_embed("segment_embedding", segment_embedding, segment_ids))
    words = _embed("word_embedding", word_embedding, input_ids)
    total = _sum(words, *terms)
    y = layer_normalization(total, _like(total, gamma), _like(total, beta), epsilon=epsilon)[0]
    counts = core.full((batch,), 0, dtypes.INT32)
    if mask is not None:
        core.check_shape("mask", mask, input_ids.shape)
        counts = core.reduce_sum(core.convert(core.equal(mask, 1), dtypes.INT32), 1)
    return _like(words, y), counts, _like(words, total)


@operator("GroupNorm", domain=MICROSOFT)
def group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """`activation` 1 is SiLU."""
    core.check_choice("activation", activation, (0, 1))
    channels = -1 if channels_last else 1
    y = core.moveaxis(core.widen(x), channels, 1)
    y = group_normalization(y, _like(y, gamma), _like(y, beta), num_groups=groups, epsilon=epsilon)
    return _like(x, core.moveaxis(swish(y) if activation else y, 1, channels))


@operator("SkipGroupNorm", domain=MICROSOFT)
def skip_group_norm(
    x: Value,
    gamma: Value,
    beta: Value,
    skip: Value,
    bias: Value | None = None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Value, Value]:
    core.check_rank("X", x, 4)
    core.check_rank("skip", skip, 2, 4)
    channels = 3 if channels_last else 1
    if skip.rank == 2:
        skip = core.broadcast_to(skip, x.shape, (0, channels))
    total = _sum(x, skip, None if bias is None else core.along(bias, channels, 4))
    y = group_norm(
        total, gamma, beta, groups=groups, activation=activation, channels_last=channels_last, epsilon=epsilon
    )
    return _like(x, y), _like(x, total)
