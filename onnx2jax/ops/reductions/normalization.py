"""Normalisations. Statistics are in at least float32, and variances are taken about the mean."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes
from onnx2jax.ops.attributes import stash_dtype
from onnx2jax.ops.reductions.reduce import distinct_axes, guarded_sqrt
from onnx2jax.ops.registry import Fixed, operator

# Dividing by the largest element, clipped to this and its reciprocal, keeps squares within float32.
_MAX_RESCALING = 2.0**100


def _stashed(x: Value, stash_type: int) -> Value:
    """`x` in the type for its statistics. `stash_type` can raise the precision, but never lowers it."""
    wants_double = stash_dtype(stash_type) == dtypes.FLOAT64
    return core.convert(x, dtypes.FLOAT64) if wants_double else core.widen(x)


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """The mean, `x` less the mean, and the variance, all of the rank of `x`."""
    mean = core.reduce_mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, centred, core.reduce_mean(centred * centred, axes, keepdims=True)


def _trailing_axes(x: Value, axis: int) -> range:
    return range(core.normalize_axis(axis, x.rank), x.rank)


def _channels(x: Value) -> Size:
    if x.rank < 2:
        raise ShapeError(f"the input is {x}, but must have a batch axis and a channel axis")
    return x.shape[1]


def _check_vectors(size: Size, **vectors: Value) -> None:
    for name, vector in vectors.items():
        core.check_shape(name, vector, (size,))


def _per_channel(vector: Value, x: Value) -> Value:
    return core.broadcast_to(core.convert(vector, x.dtype), x.shape, axes=[1])


@operator("LayerNormalization")  # standard from opset 17, but ONNX Runtime emits it at any opset
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value, Value]:
    """Returns the normalised tensor, the mean and the reciprocal of the standard deviation."""
    wide, axes = _stashed(x, stash_type), tuple(_trailing_axes(x, axis))
    mean, centred, variance = _moments(wide, axes)
    offset = core.constant(epsilon, wide.dtype)
    inverse = core.rsqrt(variance + offset)
    normalized = core.composite(core.LayerNorm(axes), centred * inverse, [wide, offset])
    y = core.convert(normalized, scale.dtype) * core.broadcast_to(scale, x.shape)
    if bias is not None:
        y = y + core.broadcast_to(bias, x.shape)
    stash = stash_dtype(stash_type)
    return y, core.convert(mean, stash), core.convert(inverse, stash)


@operator("RMSNormalization", since=23)
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide, axes = _stashed(x, stash_type), tuple(_trailing_axes(x, axis))
    offset = core.constant(epsilon, wide.dtype)
    inverse = core.rsqrt(core.reduce_mean(wide * wide, axes, keepdims=True) + offset)
    normalized = core.composite(core.RmsNorm(axes), wide * inverse, [wide, offset])
    return core.convert(normalized, scale.dtype) * core.broadcast_to(scale, x.shape)


def _group_size(x: Value, groups: int) -> Size:
    channels = _channels(x)
    if groups < 1 or core.differ(channels % groups, 0):
        raise ShapeError(f"the {channels} channels of {x} cannot be split into {groups} groups")
    return channels // groups


def _group_mean(x: Value, group_size: Size) -> Value:
    """The mean of each channel's group, as [N, C, 1, ...]. It never reshapes `x`, whose layout stays free."""
    space = range(2, x.rank)
    means = core.reduce_mean(x, space)
    if group_size != 1:
        groups = core.reshape(means, (x.shape[0], x.shape[1] // group_size, group_size))
        shared = core.broadcast_to(core.reduce_mean(groups, 2), groups.shape, axes=(0, 1))
        means = core.reshape(shared, means.shape)
    return core.unsqueeze(means, space)


def _normalize_groups(x: Value, scale: Value, bias: Value, group_size: Size, epsilon: float) -> Value:
    _check_vectors(_channels(x), scale=scale, bias=bias)
    centred = x - _group_mean(x, group_size)
    inverse = core.rsqrt(_group_mean(centred * centred, group_size) + epsilon)
    return centred * (inverse * _per_channel(scale, inverse)) + _per_channel(bias, x)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    y = _normalize_groups(_stashed(x, stash_type), scale, bias, _group_size(x, num_groups), epsilon)
    return core.convert(y, x.dtype)


@operator("GroupNormalization", since=18)
def group_normalization_18(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Value:
    """Before opset 21, scale and bias have an element per group, not per channel."""
    groups = (num_groups, _group_size(x, num_groups))
    _check_vectors(num_groups, scale=scale, bias=bias)
    scale, bias = (core.flatten(core.broadcast_to(vector, groups, axes=[0])) for vector in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@operator("InstanceNormalization")
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    y = _normalize_groups(core.widen(_with_image_axes(x)), scale, bias, 1, epsilon)
    return core.reshape(core.convert(y, x.dtype), x.shape)


def _with_image_axes(x: Value) -> Value:
    """Restores the spatial axes of an image that was flattened to [batch, groups, rest].

    PyTorch writes GroupNorm on such a tensor, which would force a copy.
    """
    match x:
        case Value(core.Reshape((batch, int(groups), _)), (image,)) if image.rank > 3 and groups:
            if image.shape[0] == batch and image.shape[1] % groups == 0:
                return core.reshape(image, (batch, groups, image.shape[1] // groups, *image.shape[2:]))
    return x


def _normalize_batch(
    x: Value, parameters: Sequence[Value], epsilon: float, momentum: float, training: bool
) -> list[Value]:
    """Returns the normalised tensor, and in training the running mean and variance, then this batch's."""
    wide = core.widen(x[:, None] if x.rank == 1 else x)
    scale, bias, mean, variance = (core.convert(vector, wide.dtype) for vector in parameters)
    _check_vectors(_channels(wide), scale=scale, bias=bias, mean=mean, variance=variance)
    statistics: list[Value] = []
    if training:
        batch_mean, wide, batch_variance = _moments(wide, core.without(range(wide.rank), [1]))
        batch = [core.flatten(batch_mean), core.flatten(batch_variance)]
        pairs = zip((mean, variance), batch, strict=True)
        statistics = [*(old * momentum + new * (1 - momentum) for old, new in pairs), *batch]
        factor, offset = scale * core.rsqrt(batch[1] + epsilon), bias
    else:  # one product and one sum per element, a form that folds into a convolution
        factor = scale * core.rsqrt(variance + epsilon)
        offset = bias - mean * factor
    y = core.convert(wide * _per_channel(factor, wide) + _per_channel(offset, wide), x.dtype)
    return [core.reshape(y, x.shape), *(core.convert(vector, parameters[2].dtype) for vector in statistics)]


@operator("BatchNormalization", since=14)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Fixed,
    variance: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> list[Value]:
    return _normalize_batch(x, (scale, bias, mean, variance), epsilon, momentum, bool(training_mode))


@operator("BatchNormalization", since=7)
def batch_normalization_7(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Fixed,
    variance: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    output_count: int,
) -> list[Value]:
    """From opset 7 to 13, a node is in training mode if it has outputs for the statistics."""
    is_test = int(output_count == 1)
    return batch_normalization_1(
        x, scale, bias, mean, variance, epsilon=epsilon, momentum=momentum, spatial=spatial, is_test=is_test
    )


@operator("BatchNormalization", since=1)
def batch_normalization_1(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Fixed,
    variance: Fixed,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    is_test: int = 0,
) -> list[Value]:
    """Unless `spatial`, each element of a sample may have parameters of its own."""
    parameters = [scale, bias, mean, variance]
    if spatial or (is_test and scale.shape == x.shape[1:2]):
        return _normalize_batch(x, parameters, epsilon, momentum, not is_test)
    rows = core.reshape(x, (*x.shape[:1], core.product(x.shape[1:])))
    y, *statistics = _normalize_batch(rows, [*map(core.flatten, parameters)], epsilon, momentum, not is_test)
    return [core.reshape(y, x.shape), *(core.reshape(vector, mean.shape) for vector in statistics)]


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """A vector of zeros gives zeros, and not NaN."""
    core.check_choice("p", p, (1, 2))
    wide = core.widen(x)
    peak = core.reduce_max(abs(core.stop_gradient(wide)), axis, keepdims=True)
    scaled = wide / core.clip(peak, 1 / _MAX_RESCALING, _MAX_RESCALING)
    total = core.reduce_sum(abs(scaled) if p == 1 else scaled * scaled, axis, keepdims=True)
    is_zero = core.equal(total, 0)
    total = core.where(is_zero, 1, total)
    return core.convert(core.where(is_zero, 0, scaled / (total if p == 1 else core.sqrt(total))), x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    _, centred, variance = _moments(core.widen(x), distinct_axes(axes, x.rank))
    return core.convert(centred / (guarded_sqrt(variance) + epsilon), x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    if size < 1:
        raise InvalidModelError(f"size is {size}, but must be positive")
    _channels(x)
    wide, ones = core.widen(x), (1,) * x.rank
    pads = core.replaced([(0, 0)] * x.rank, 1, ((size - 1) // 2, size // 2))
    squares = core.reduce_window("sum", wide * wide, core.replaced(ones, 1, size), ones, ones, pads)
    return core.convert(wide * core.binary("pow", squares * (alpha / size) + bias, -beta), x.dtype)
