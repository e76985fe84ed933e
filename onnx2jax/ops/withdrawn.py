"""The experimental operators that ONNX has withdrawn, and that old published models still hold.

The onnx package no longer specifies them, so they follow ONNX Runtime.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Value
from onnx2jax.ops.attributes import check_length
from onnx2jax.ops.elementwise.activation import softplus
from onnx2jax.ops.reductions.normalization import mean_variance_normalization
from onnx2jax.ops.registry import Ints, Static, operator
from onnx2jax.ops.tensors.slice import slice_


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    core.check_kind("Affine", x.type, "f")
    return alpha * x + beta


@operator("Scale")
def scaled(x: Value, *, scale: float = 1.0) -> Value:
    core.check_kind("Scale", x.type, "f")
    return scale * x


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    core.check_kind("ScaledTanh", x.type, "f")
    return alpha * core.tanh(beta * x)


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    core.check_kind("ParametricSoftplus", x.type, "f")
    return alpha * softplus(beta * x)


@operator("ImageScaler")
def image_scaler(x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    """Scales an image, and adds to each channel its own number from `bias`."""
    core.check_kind("ImageScaler", x.type, "f")
    core.check_rank("the image", x, 4)
    if not bias:
        return scale * x
    if core.differ(x.shape[1], len(bias)):
        raise ShapeError(f"bias has {len(bias)} elements, but must have one for each channel of {x}")
    return scale * x + core.along(core.constant(bias, x.dtype), 1, x.rank)


@operator("Crop")
def crop(x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """Cuts `border`, which is left, top, right and bottom, off an image.

    `scale`, the result's height and width, takes the place of the last two.
    """
    core.check_rank("the image", x, 4)
    check_length("border", border, 4)
    check_length("scale", scale, 0, 2)
    if min(*border, *scale) < 0:
        raise InvalidModelError(f"border is {list(border)} and scale {list(scale)}, but none may be negative")
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    for axis, start, size in ((2, top, height), (3, left, width)):
        if core.exceeds(0, size) or core.exceeds(start + size, x.shape[axis]):
            raise ShapeError(f"cannot crop {x} with border {list(border)} and scale {list(scale)}")
    return core.narrow(core.narrow(x, 2, top, height), 3, left, width)


@operator("DynamicSlice")
def dynamic_slice(x: Value, starts: Static, ends: Static, axes: Ints | None = None) -> Value:
    return slice_(x, starts, ends, axes)


@operator("MeanVarianceNormalization")
def mean_variance_normalization_1(
    x: Value, *, across_channels: int = 0, normalize_variance: int = 1
) -> Value:
    """The version before opset 9, whose statistics are taken over the batch too."""
    core.check_kind("MeanVarianceNormalization", x.type, "f")
    core.check_rank("the image", x, 4)
    axes = (0, 1, 2, 3) if across_channels else (0, 2, 3)
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes, epsilon=0.0)
    wide = core.widen(x)
    return core.convert(wide - core.reduce_mean(wide, axes, keepdims=True), x.dtype)
