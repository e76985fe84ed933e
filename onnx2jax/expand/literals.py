"""Tells numbers that a person wrote from numbers that training found, by their values alone."""

import math

import numpy as np

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import Array

_MAX_SCANNED = 2**22  # elements; a larger tensor is taken for a learned one
_MAX_WIDTH = 2**14  # the largest n for which 1 / n and the roots of n are recognised
_FILL = 9984  # 10,000 in bfloat16, the least that a mask fills in
_MAX_EPSILON = 1.001e-3
_MATHEMATICAL = np.array([
    *(math.pi * factor for factor in (0.25, 0.5, 1, 2, 4, 1 / 180)),
    *(2 / math.pi, math.sqrt(2 / math.pi), math.sqrt(math.pi), math.sqrt(2 * math.pi), math.log(2 * math.pi)),
    *(math.log(2 * math.pi) / 2, math.e, math.log(2), math.log(10), math.log(10000), math.sqrt(2)),
    *(0.044715, 0.044715 * math.sqrt(2 / math.pi), 1.702),  # the approximations of GELU
    *(1.6732632, 1.0507010),  # SELU
])  # fmt: skip


def _number(x: Array) -> float:
    return float(x.flat[0])


def _equals(x: Array, candidates: Array | list[float], tolerance: float = 3e-7) -> bool:
    """Whether the size of the number `x` is one of the candidates, as far as its type can tell."""
    rounded = np.asarray(candidates).astype(x.dtype).astype(np.float64)
    return bool((np.abs(rounded - abs(_number(x))) <= tolerance * abs(_number(x))).any())


def is_uniform(x: Array) -> bool:
    """Whether all elements are equal. That is so for a fill value, but also for an untrained bias."""
    return x.size > 0 and bool(x.flat[0] == x.flat[-1] and (x == x.flat[0]).all())


def starts_like_noise(x: Array) -> bool:
    """Whether the first few elements all differ and have both signs, as those of most learned weights do."""
    x = x.squeeze()
    corner = x[(slice(4),) * 2 + (0,) * (x.ndim - 2)] if x.ndim > 1 and x.size else x.reshape(-1)[:16]
    values = corner.astype(np.float32).ravel().tolist()
    return len(set(values)) == len(values) > 0 and min(values) < 0 < max(values)


def is_fill(x: Array) -> bool:
    """Whether it holds an infinity or a NaN, or nothing but one number that is low enough to mask a score."""
    return (is_uniform(x) and _number(x) <= -_FILL) or (x.size <= _MAX_SCANNED and not np.isfinite(x).all())


def is_tiny(x: Array) -> bool:
    """Whether it is one positive number that is as small as an epsilon."""
    return is_uniform(x) and 0 < _number(x) <= _MAX_EPSILON


def is_whole(x: Array) -> bool:
    return bool((x.astype(np.float64) % 1 == 0).all())


def is_mathematical(x: Array) -> bool:
    """Whether the number is a well-known constant, such as π, √2 or one of GELU's, or the inverse of one."""
    return _equals(x, np.concatenate([_MATHEMATICAL, 1 / _MATHEMATICAL[:-5]]), 1e-5)


def is_root(x: Array) -> bool:
    """Whether the number is a square or fourth root of a width, or the inverse, as an attention scale is."""
    size = abs(_number(x))
    widths = ((round(size**p), p) for p in (2, -2, -4) if 1 / _MAX_WIDTH < size < _MAX_WIDTH)
    return _equals(x, [n ** (1 / p) for n, p in widths if 1 < n <= _MAX_WIDTH])


def is_plain(x: Array) -> bool:
    """Whether the number is one that people write, such as 255, 0.75, 0.1, 1e-5, 1 / 6 or a root."""
    size = abs(_number(x))
    if size == 0 or not 1e-30 < size < 1e30:
        return True
    inverse = 1 / min(max(round(1 / size), 1), _MAX_WIDTH)
    return _equals(x, [round(size * 4) / 4, float(f"{size:.0e}"), inverse]) or is_root(x)


def is_short(x: Array) -> bool:
    """Whether the number has at most five digits, which hardly any that training found has."""
    return _equals(x, [abs(float(f"{_number(x):.5g}"))], 0)


def is_fixed_filter(x: Array) -> bool:
    """Whether a depthwise kernel has the same uneven taps for each of its channels, as a blur does."""
    return x.ndim > 2 and x.shape[0] > 1 and x.shape[1] == 1 and not is_uniform(x) and bool((x == x[0]).all())


def is_grid(x: Array) -> bool:
    """Whether it holds several values that are all multiples of a half, or are evenly spaced.

    Coordinates, anchors and strides are, and trained weights are not.
    """
    if x.size > _MAX_SCANNED or len(values := np.unique(x.astype(np.float64))) < 2:
        return False
    # Rounding to a 16-bit type also spaces values evenly, so the steps must be far larger than the type's.
    error = float(np.abs(values).max()) * (2.0**-7 if x.dtype in dtypes.HALF_FLOATS else 2.0**-22)
    steps = np.diff(values)
    is_even = len(values) > 3 and steps.min() > 4 * error and np.ptp(steps) <= 2 * error
    return bool(is_even) or is_whole(2 * values)
