"""Fourier transforms, their windows and the mel filter bank.

A signal's last axis holds a real part and, if its size is 2, an imaginary one.
"""

import math
from collections.abc import Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import ShapeError, Size, Value, dtypes
from onnx2jax.core.dtypes import FLOAT64
from onnx2jax.ops.operands import fit_axis
from onnx2jax.ops.registry import Count, Fixed, Int, operator

_SHORT_FRAME = 32


def _check_positive(name: str, size: Size) -> None:
    if core.exceeds(1, size):
        raise ShapeError(f"{name} is {size}, but must be positive")


def _check_parts(x: Value, *counts: int) -> None:
    core.check_kind("a Fourier transform", x.type, "f")
    if x.rank < 2 or core.is_none_of(x.shape[-1], *counts):
        choices = " or ".join(map(str, counts))
        raise ShapeError(f"the signal is {x}, but needs an axis of samples, and a last one of size {choices}")


def _is_own_mirror(bins: Size, length: Size) -> Value:
    """True at frequency 0 and, for an even length, at the highest one."""
    return core.equal(core.iota(bins), 0) | core.equal(2 * core.iota(bins), length)


def _transform(x: Value, axis: int, length: Size, kept: Size, inverse: bool = False) -> Value:
    """The first `kept` points of the transform over `length` points."""
    parts = core.moveaxis(fit_axis(fit_axis(core.widen(x), axis, length), -1, 2), axis, -2)
    spectrum = core.fft(core.binary("complex", parts[..., 0], parts[..., 1]), inverse)
    spectrum = core.moveaxis(core.narrow(spectrum, -1, 0, kept), -1, axis)
    imaginary = core.unary("imag", spectrum)
    if x.shape[-1] == 1:  # these bins of a real signal are real, and noise there would flip their phase
        imaginary = core.where(core.along(_is_own_mirror(kept, length), axis, spectrum.rank), 0, imaginary)
    return core.stack([core.unary("real", spectrum), imaginary], -1)


def _short_transform(frames: Value, length: int, kept: int) -> Value:
    """Transforms real frames by a product with the Fourier matrix, which is faster than many tiny FFTs.

    An FFT also gives exactly 0 + 0i for most bins of a constant frame, where ONNX Runtime leaves
    rounding noise, as this does. Vocoders that take the phase as atan(imag / real) rely on that noise.
    """
    angles = np.outer(np.arange(length), np.arange(kept)) * (-math.tau / length)
    return core.dot(
        frames, core.constant(np.stack([np.cos(angles), np.sin(angles)], -1), frames.dtype), ([2], [0])
    )


def _real_inverse(x: Value, axis: int, length: Size) -> Value:
    """The real signal of a one-sided spectrum. A bin counts twice if its mirror image is missing."""
    bins = length // 2 + 1
    half = fit_axis(core.widen(x), axis, bins)
    doubled = core.where(core.along(_is_own_mirror(bins, length), axis, x.rank), half, 2 * half)
    return _transform(doubled, axis, length, length, inverse=True)[..., :1]


@operator("DFT", since=20)
def dft(
    x: Value, dft_length: Count | None = None, axis: Int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Value:
    _check_parts(x, *((2 if inverse else 1,) if onesided else (1, 2)))
    axis = core.normalize_axis(-2 if axis is None else axis, x.rank)
    if axis == x.rank - 1:
        raise ShapeError(f"cannot transform the last axis of {x}, which holds the parts of complex numbers")
    default = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = default if dft_length is None else dft_length
    _check_positive("the transform's length", length)
    if inverse and onesided:
        return core.convert(_real_inverse(x, axis, length), x.dtype)
    kept = length // 2 + 1 if onesided else length
    return core.convert(_transform(x, axis, length, kept, bool(inverse)), x.dtype)


@operator("DFT", since=17)
def dft_17(
    x: Value, dft_length: Count | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return dft(x, dft_length, axis, inverse=inverse, onesided=onesided)


@operator("STFT", since=17)
def stft(
    x: Value,
    frame_step: Count,
    window: Value | None = None,
    frame_length: Count | None = None,
    *,
    onesided: int = 1,
) -> Value:
    """Also takes a real signal without its last axis, which PyTorch exports and ONNX Runtime accepts."""
    core.check_rank("the signal", x, 2, 3)
    x = x if x.rank == 3 else x[..., None]
    _check_parts(x, 1, 2)
    default = x.shape[1] if window is None else window.size
    length = default if frame_length is None else frame_length
    _check_positive("frame_step", frame_step)
    _check_positive("the frame's length", length)
    if core.exceeds(length, x.shape[1]):
        raise ShapeError(f"a frame of {length} samples does not fit in the signal {x}")
    starts = core.iota((x.shape[1] - length) // frame_step + 1) * frame_step
    frames = core.gather(core.widen(x), [starts[:, None] + core.iota(length)], 1, in_range=True)
    if window is not None:
        core.check_shape("the window", window, (length,))
        frames = frames * core.reshape(core.convert(window, frames.dtype), (length, 1))
    kept = length // 2 + 1 if onesided else length
    if x.shape[-1] == 1 and isinstance(length, int) and length <= _SHORT_FRAME:
        return core.convert(_short_transform(frames[..., 0], length, int(kept)), x.dtype)
    return core.convert(_transform(frames, 2, length, kept), x.dtype)


def _cosine_sum(size: Size, coefficients: Sequence[float], periodic: int, output_datatype: int) -> Value:
    """The window whose k-th coefficient scales k periods of a cosine."""
    dtype = dtypes.from_onnx(output_datatype)
    phase = core.iota(size, dtypes.at_least_float32(dtype)) / (size if periodic else size - 1)
    window = core.full((size,), coefficients[0], phase.dtype)
    for k, coefficient in enumerate(coefficients[1:], start=1):
        window = window + coefficient * core.unary("cos", k * math.tau * phase)
    return core.convert(window, dtype)


@operator("HannWindow", since=17)
def hann_window(size: Count, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(size, (0.5, -0.5), periodic, output_datatype)


@operator("BlackmanWindow", since=17)
def blackman_window(size: Count, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return _cosine_sum(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Count, *, alpha: float = 0.54, beta: float = 0.46, periodic: int = 1, output_datatype: int = 1
) -> Value:
    return _cosine_sum(size, (alpha, -beta), periodic, output_datatype)


@operator("HammingWindow", since=17)
def hamming_window_17(size: Count, *, periodic: int = 1, output_datatype: int = 1) -> Value:
    return hamming_window(
        size, alpha=25 / 46, beta=21 / 46, periodic=periodic, output_datatype=output_datatype
    )


@operator("MelWeightMatrix", since=17)
def mel_weight_matrix(
    num_mel_bins: Count,
    dft_length: Count,
    sample_rate: Fixed,
    lower_edge_hertz: Fixed,
    upper_edge_hertz: Fixed,
    *,
    output_datatype: int = 1,
) -> Value:
    """Triangles whose corners are evenly spaced in mels, then rounded down to whole bins.

    The corners are found in float64, as a rounding error could move one by a bin.
    """
    scalars = (sample_rate, lower_edge_hertz, upper_edge_hertz)
    rate, low, high = (core.convert(core.reshape(x, ()), FLOAT64) for x in scalars)
    fractions = core.iota(num_mel_bins + 2, FLOAT64) / (num_mel_bins + 2)
    hertz = (700 + low) * core.binary("pow", (700 + high) / (700 + low), fractions) - 700
    dtype = dtypes.from_onnx(output_datatype)
    corners = core.convert(core.floor(hertz * (dft_length + 1) / rate), dtypes.at_least_float32(dtype))
    left, peak, right = (core.narrow(corners, 0, start, num_mel_bins) for start in range(3))
    offset = core.iota(dft_length // 2 + 1, corners.dtype)[:, None] - peak
    width = core.maximum(core.where(offset < 0, peak - left, right - peak), 1)
    return core.convert(core.maximum(width - abs(offset), 0) / width, dtype)
