"""Resize and Upsample: from their inputs and attributes to a new length and a scale for each axis."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from functools import lru_cache, reduce

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Undecided, Value, dtypes
from onnx2jax.ops.control.subgraph import all_hold
from onnx2jax.ops.registry import Sizes, Static, operator
from onnx2jax.ops.vision import resample
from onnx2jax.ops.vision.resample import CROP, Stretch

_MAX_DENOMINATOR = 1024
_CHECKED_SIZES = 2**20


@lru_cache(maxsize=256)
def _as_fraction(scale: float) -> Fraction | None:
    """A simple fraction that gives the same lengths as `scale`, as 3/5 does for the float32 0.6."""
    fraction = Fraction(scale).limit_denominator(_MAX_DENOMINATOR)
    if fraction == scale:
        return fraction
    if scale > _MAX_DENOMINATOR:
        return None
    sizes = np.arange(_CHECKED_SIZES)
    lengths = np.floor(sizes.astype(np.float32) * np.float32(scale))
    return fraction if (lengths == sizes * fraction.numerator // fraction.denominator).all() else None


def _scaled_size(size: Size, scale: float) -> Size:
    """floor(size * scale), with the product rounded to float32: 10 * 0.7 is 7."""
    if not 0 < scale < math.inf:
        raise ShapeError(f"a scale is {scale}, but must be positive and finite")
    if (fraction := _as_fraction(scale)) is not None:
        return size * fraction.numerator // fraction.denominator
    if isinstance(size, core.Dim):
        return _scaled_in_program(size, core.constant(scale, dtypes.FLOAT32))
    return int(np.float32(size) * np.float32(scale))


def _scaled_in_program(size: Size, scale: Value) -> Size:
    """The scaled size as a new symbol. On bounded sizes, a scale that is not positive fails its guard."""
    length = core.where(scale > 0, core.convert(scale, dtypes.FLOAT32) * size, -1)
    return core.unknown_size(core.convert(length, dtypes.INT64))


def _from_scales(
    shape: Sequence[Size], scales: Value, shown: Value | None
) -> tuple[Sequence[Size], Sequence[Value]]:
    """Each axis's new length and scale, from `scales`. `shown` is the share of each that a region covers."""
    core.check_shape("scales", scales, [len(shape)])
    scales = core.reshape(scales, [len(shape)])  # its declared length may be symbolic
    try:
        scales = core.constant(core.read(scales))
        factors = core.read(scales if shown is None else scales * core.convert(shown, scales.dtype))
    except Undecided:
        each = core.scalars(scales if shown is None else scales * core.convert(shown, scales.dtype))
        return [
            _scaled_in_program(size, x)
            if x.data is None or core.holds_dims(x)
            else _scaled_size(size, float(x.data))
            for size, x in zip(shape, each, strict=True)
        ], core.scalars(scales)
    return list(map(_scaled_size, shape, factors.tolist())), core.unstack(scales)


def _from_sizes(
    shape: Sequence[Size], sizes: Sequence[Size], policy: str, dtype: dtypes.DType
) -> tuple[Sequence[Size], Sequence[Value]]:
    """Each axis's new length and scale, from `sizes` and the policy for the aspect ratio."""
    core.check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if len(sizes) != len(shape):
        raise ShapeError(f"sizes is {list(sizes)}, but must have an entry for each of {len(shape)} axes")
    pairs = list(zip(sizes, shape, strict=True))
    if any(old == 0 and core.differ(new, 0) for new, old in pairs):
        raise ShapeError(f"cannot resize the empty axes {list(shape)} to {list(sizes)}")
    scales = [_ratio(new, old, dtype) for new, old in pairs]
    if policy == "stretch":
        return sizes, scales
    pick, pick_size = (
        (core.minimum, core.min_size) if policy == "not_larger" else (core.maximum, core.max_size)
    )
    lengths = [reduce(pick_size, (_in_proportion(size, new, old) for new, old in pairs)) for size in shape]
    return lengths, [reduce(pick, scales)] * len(shape)


def _in_proportion(size: Size, new: Size, old: Size) -> Size:
    """size * new / old, with halves rounded up."""
    return new if size == old else (2 * size * new + old) // (2 * old)


def _ratio(new: Size, old: Size, dtype: dtypes.DType) -> Value:
    """new / old as a scalar. If it is a whole number, it is known even for symbolic sizes."""
    whole = 1 if new == old else new // old
    if isinstance(whole, int) and whole * old == new:
        return core.constant(whole, dtype)
    return core.constant(new, dtype) / core.constant(old, dtype)


def _stretches(
    x: Value,
    roi: Value | None,
    scales: Value | None,
    sizes: Sequence[Size] | None,
    axes: Sequence[int],
    transform: str,
    policy: str,
    dtype: dtypes.DType,
) -> list[Stretch]:
    """A Stretch for each axis that changes.

    The innermost comes first: its gather is the slowest, so it gets the least data.
    """
    core.check_choice("coordinate_transformation_mode", transform, resample.TRANSFORMS)
    shape, count = [x.shape[axis] for axis in axes], len(axes)
    if transform != CROP or (roi is not None and roi.size == 0):
        roi = None
    region = core.constant([0] * count + [1] * count, dtype) if roi is None else core.convert(roi, dtype)
    core.check_shape("roi", region, [2 * count])
    starts, ends = core.split(region, [count, count], 0)
    scales = None if scales is None or scales.size == 0 else scales
    if sizes and scales is None:
        lengths, factors = _from_sizes(shape, sizes, policy, dtype)
    elif scales is not None and not sizes:
        lengths, factors = _from_scales(shape, scales, None if roi is None else ends - starts)
    else:
        raise InvalidModelError("exactly one of scales and sizes must be given")
    stretches = (
        Stretch(axis, shape[i], lengths[i], core.convert(factors[i], dtype), transform, (starts[i], ends[i]))
        for i, axis in enumerate(axes)
    )
    return sorted((s for s in stretches if not s.is_identity), key=lambda stretch: -stretch.axis)


def _without_copies(stretches: Sequence[Stretch], *, each_axis: bool = False) -> list[Stretch]:
    """Drops the stretches that ONNX Runtime treats as copies, or marks them if only run time can tell.

    It copies a tensor that keeps its shape, whatever the scales are. With antialiasing it decides that for
    `each_axis`. Otherwise, if one axis changes, it resamples them all.
    """
    kept = [core.equal(core.constant(stretch.length), stretch.size) for stretch in stretches]
    copies = kept if each_axis else [all_hold(kept)] * len(kept)
    return [
        replace(stretch, copied=copied) if copied.data is None else stretch
        for stretch, copied in zip(stretches, copies, strict=True)
        if copied.data is None or not copied.data
    ]


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Static | None = None,
    scales: Static | None = None,
    sizes: Sizes | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Value:
    """Integers are interpolated as floats, then rounded and saturated."""
    core.check_choice("mode", mode, ("nearest", "linear", "cubic"))
    core.check_choice("nearest_mode", nearest_mode, resample.ROUNDINGS)
    dtype = dtypes.FLOAT32 if mode == "nearest" else dtypes.at_least_float32(x.dtype)
    axes = core.normalize_axes(axes or None, x.rank)
    transform = coordinate_transformation_mode
    stretches = _stretches(x, roi, scales, sizes, axes, transform, keep_aspect_ratio_policy, dtype)
    if mode != "cubic" and transform != CROP:  # PyTorch's cubic resamples even an axis that keeps its size
        stretches = _without_copies(stretches, each_axis=bool(antialias))
    if not stretches:
        return x
    if mode == "nearest":
        y = reduce(lambda y, stretch: resample.pick_nearest(y, stretch, nearest_mode), stretches, x)
    else:
        core.check_kind(f"{mode} interpolation", x.type, "if")
        interpolate = resample.interpolate_antialiased if antialias else resample.interpolate
        y = core.widen(x)
        for stretch in stretches:
            y = interpolate(y, stretch, mode, cubic_coeff_a, bool(exclude_outside))
        if dtypes.is_float(x.dtype):
            y = core.convert(y, x.dtype)
        else:  # they may be the codes of a quantized tensor, whose gradient passes through the rounding
            y = core.with_gradient(core.convert(core.unary("round", y), x.dtype), y)
    for stretch in stretches if transform == CROP else ():
        y = resample.fill_outside(y, stretch, extrapolation_value)
    return y


@operator("Resize", since=10)
@operator("Upsample", since=9)
def resize_10(x: Value, scales: Static, *, mode: str = "nearest") -> Value:
    """Coordinates are asymmetric, and nearest sampling rounds up on the axes that shrink."""
    core.check_choice("mode", mode, ("nearest", "linear"))
    if mode == "linear":
        return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric")
    stretches = _stretches(x, None, scales, None, range(x.rank), "asymmetric", "stretch", dtypes.FLOAT32)
    for stretch in _without_copies(stretches):
        scale = resample.known(stretch.scale)
        x = resample.pick_nearest(
            x, stretch, "by_scale" if scale is None else "ceil" if scale < 1 else "floor"
        )
    return x


@operator("Upsample", since=7)
def upsample_7(x: Value, *, scales: Sequence[float], mode: str = "nearest") -> Value:
    return resize_10(x, core.constant(np.array(scales, np.float32)), mode=mode)


@operator("Upsample", since=1)
def upsample_1(x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Value:
    return upsample_7(
        x, scales=(1, 1, height_scale, width_scale), mode="linear" if mode == "bilinear" else mode
    )
