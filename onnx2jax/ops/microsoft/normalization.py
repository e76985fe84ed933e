"""ONNX Runtime's normalisations, most of them fused with the sum that comes before."""

from onnx2jax import core
from onnx2jax.core import ShapeError, Value
from onnx2jax.ops.attributes import stash_dtype
from onnx2jax.ops.elementwise.activation import swish
from onnx2jax.ops.reductions.normalization import group_normalization, layer_normalization, rms_normalization
from onnx2jax.ops.registry import MICROSOFT, operator


def wide_sum(x: Value, *terms: Value | None) -> Value:
    """The sum of `x` and the terms that are not None, in at least float32 and in the shape of `x`."""
    total = core.widen(x)
    for term in terms:
        if term is not None:
            total += core.broadcast_to(core.convert(term, total.dtype), x.shape)
    return total


def like(x: Value, weight: Value) -> Value:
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
    return y, core.convert(inverse_root, stash_dtype(stash_type))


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
    total = wide_sum(x, skip, bias)
    shift = None if beta is None else like(total, beta)
    y, mean, inverse_root = layer_normalization(total, like(total, gamma), shift, epsilon=epsilon)
    return like(x, y), mean, inverse_root, like(x, total)


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_simplified_layer_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """A sum followed by RMSNormalization. No mean is taken away, so the output for the mean is zero."""
    total = wide_sum(x, skip, bias)
    y, inverse_root = simplified_layer_normalization(total, gamma, epsilon=epsilon)
    return like(x, y), core.full(inverse_root.shape, 0, inverse_root.dtype), inverse_root, like(x, total)


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Value, scale: Value, gate: Value, *, activation: str = "silu", epsilon: float = 1e-5
) -> Value:
    """RMSNormalization of each run of channels that is as long as `scale`, times the activated `gate`."""
    core.check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    core.check_rank("scale", scale, 1)
    core.check_shape("gate", gate, x.shape)
    (size,) = scale.shape
    if x.rank == 0 or size == 0 or core.differ(x.shape[-1] % size, 0):
        raise ShapeError(f"the last axis of X, {x}, must be a multiple of the length of scale, {size}")
    heads = core.reshape(core.widen(x), (*x.shape[:-1], x.shape[-1] // size, size))
    y = core.reshape(rms_normalization(heads, like(heads, scale), epsilon=epsilon), x.shape)
    return like(x, y * (core.sigmoid if activation == "sigmoid" else swish)(like(y, gate)))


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
    """GroupNormalization, followed by SiLU if `activation` is 1."""
    core.check_choice("activation", activation, (0, 1))
    channels = -1 if channels_last else 1
    y = core.moveaxis(core.widen(x), channels, 1)
    y = group_normalization(y, like(y, gamma), like(y, beta), num_groups=groups, epsilon=epsilon)
    return like(x, core.moveaxis(swish(y) if activation else y, 1, channels))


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
    total = wide_sum(x, skip, None if bias is None else core.along(bias, channels, 4))
    y = group_norm(
        total, gamma, beta, groups=groups, activation=activation, channels_last=channels_last, epsilon=epsilon
    )
    return like(x, y), like(x, total)
