"""Tells a table that a formula gave from a weight that was learned, by its values alone.

A learned weight must not be frozen, so each test asks for a structure that neither training nor a usual
initialisation gives. Each looks at a corner first, which is as far as it gets with a learned weight.
"""

import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import Array

_Floats: TypeAlias = NDArray[np.float64]

_CORNER = 8  # elements along each axis
_ROWS = 16  # in each sample of a wave
_MAX_HEADS = 256
_MASKED = -100  # a score that is lowered by this much gets no attention


def is_computed_table(array: Array) -> bool:
    """Whether it holds sinusoids, frequencies, a mask, ALiBi slopes, a DFT, a window or mel filters."""
    if array.dtype not in dtypes.STANDARD_FLOATS or array.size < 4:
        return False
    x = np.squeeze(array)
    with np.errstate(all="ignore"):
        if _is_additive_mask(x) or _is_alibi(x):
            return True
        while x.ndim > 1 and _is_repeated(x):
            x = x[0]
        if x.ndim == 1:
            return _is_frequencies(x) or _is_window(x)
        return _is_band(x) or _is_filter_bank(x) or _is_filter_bank(x.T) or _is_sinusoidal(x)


def _floats(x: Array) -> _Floats:
    return np.asarray(x, np.float64)


def _corner(x: Array) -> _Floats:
    return _floats(x[(slice(_CORNER),) * x.ndim])


def _is_repeated(x: Array) -> bool:
    """Whether it repeats one table along its first axis, as for a batch or for heads."""
    corner = _corner(x)
    return bool((corner == corner[0]).all()) and all(np.array_equal(part, x[0]) for part in x[1:])


def _rounding(x: _Floats) -> float:
    """The relative error of the narrowest type that holds these numbers, as they may have come from it."""
    for dtype, error in ((dtypes.BFLOAT16, 2.0**-8), (dtypes.FLOAT16, 2.0**-11)):
        if np.array_equal(x.astype(dtype).astype(np.float64), x):
            return error
    return 2.0**-16


def _is_additive_mask(x: Array) -> bool:
    """Whether it holds only zeros and one number that is low enough to hide a position."""
    corner = _corner(x)
    if x.ndim < 2 or not ((corner == 0) | (corner <= _MASKED)).all():
        return False
    low = x.min() if x.dtype != dtypes.BFLOAT16 else x.astype(np.float32).min()
    zeros = np.count_nonzero(x == 0)
    return bool(low <= _MASKED and zeros > 0 and zeros + np.count_nonzero(x == low) == x.size)


def _is_band(x: Array) -> bool:
    """Whether it has ones on several neighbouring diagonals, and zeros elsewhere.

    An identity matrix does not count, since it may be an initialisation.
    """
    if x.ndim != 2 or min(x.shape) < 4 or not np.isin(_corner(x), (0, 1)).all():
        return False
    diagonals = _floats(np.concatenate([x[:0:-1, 0], x[0]]))
    ones = np.flatnonzero(diagonals)
    is_one_run = 1 < len(ones) < len(diagonals) and ones[-1] - ones[0] == len(ones) - 1
    return bool(is_one_run and (diagonals[ones] == 1).all() and np.array_equal(x[1:, 1:], x[:-1, :-1]))


def _alibi_slopes(heads: int) -> _Floats:
    whole = 2 ** int(math.log2(heads))
    steps = np.concatenate([np.arange(1, whole + 1), np.arange(heads - whole) + 0.5])
    return _floats(2.0 ** (-8 * steps / whole))


def _is_alibi(x: Array) -> bool:
    """Whether it holds each head's ALiBi slope, or the slope times whole distances that all heads share."""

    def fits(part: _Floats) -> bool:
        part = np.where(np.abs(part) < 1e4 * len(x), part, 0).reshape(len(part), -1)  # without a causal mask
        distances = part / _alibi_slopes(len(x))[: len(part), None]
        return np.allclose(distances, np.round(distances[0]), 4 * _rounding(part), 0)

    if not (4 <= len(x) <= _MAX_HEADS and fits(_corner(x)) and x.any()):
        return False
    whole = _floats(x)
    return fits(whole) and bool(((whole != 0) & (np.abs(whole) < -_MASKED)).any())


def _is_frequencies(x: Array) -> bool:
    """Whether it is a geometric series, or a falling one that scaling for long contexts has bent."""
    if (_corner(x)[:2] <= 0).any():
        return False
    values = _floats(x)
    for first, second in (np.array_split(values, 2), (values[::2], values[1::2])):
        values = first if np.array_equal(first, second) else values  # one copy for each half of a rotation
    values = np.trim_zeros(values, "b")  # the features that are not rotated
    logs = np.log(values)
    if len(values) < 4 or not np.isfinite(logs).all():
        return False
    span = logs[0] - logs[-1]
    bend = np.abs(logs - np.linspace(logs[0], logs[-1], len(logs))).max()
    if abs(span) >= math.log(50) and bend <= 4 * _rounding(values):
        return True
    is_falling = len(values) >= 8 and 0.1 <= values[0] <= 1.001 and (np.diff(values) <= 0).all()
    steps = -np.diff(logs)
    is_steady = 0.4 * span / len(steps) <= np.median(steps)
    return bool(is_falling and is_steady and span >= math.log(1000) and bend <= 0.2 * span)


def _is_window(x: Array) -> bool:
    """Whether it is a symmetric or periodic window: Hann or a power of it, Hamming, Blackman or Bartlett."""
    if len(x) < 16 or not -1e-6 <= float(x[0]) <= 0.1 or float(x[len(x) // 2]) < 0.9:
        return False
    values = _floats(x)
    for n in (len(x), len(x) + 1):
        hann = np.hanning(n)
        for window in (hann, hann**0.5, hann**0.85, np.hamming(n), np.blackman(n), np.bartlett(n)):
            if np.allclose(values, window[: len(x)], 0, max(2 * _rounding(values), 1e-4)):
                return True
    return False


def _is_filter_bank(x: Array) -> bool:
    """Whether its rows are triangles that follow each other, overlap only neighbours, and grow wider."""
    if x.ndim != 2 or not 8 <= len(x) < x.shape[1]:
        return False
    if (corner := _corner(x)).min() < 0 or (np.count_nonzero(corner, axis=0) > 2).any():
        return False
    filters = _floats(x)
    filters = filters[filters.any(axis=1)]
    overlaps = np.count_nonzero(filters, axis=0)
    if len(filters) < 8 or not filters.min() >= 0 or overlaps.max() != 2:
        return False
    peaks, widths = filters.argmax(axis=1), np.count_nonzero(filters, axis=1)
    slopes = np.diff(filters, axis=1) * np.where(np.arange(x.shape[1] - 1) < peaks[:, None], 1, -1)
    return bool((slopes >= 0).all() and (np.diff(peaks) >= 0).all() and widths[-1] >= 2 * widths[0])


def _is_sinusoidal(x: Array) -> bool:
    if x.size < 32:
        return False
    if x.ndim > 2 and 2 in x.shape:  # cosines beside sines
        return all(map(is_computed_table, np.moveaxis(x, x.shape.index(2), 0)))
    if x.ndim > 2:
        return any(_is_waves(np.moveaxis(x, features, -1)) for features in (-1, 0))
    return any(all(map(_is_waves, parts)) for table in (x, x.T) for parts in _readings(table))


def _readings(table: Array) -> Iterator[list[Array]]:
    """Yields each way to read a table's rows as positions, as the parts that would then hold sinusoids."""
    yield [table]
    if len(table) % 2 == 0:
        yield list(np.split(table, 2))  # the real and imaginary parts of a DFT
        yield [table[::2], table[1::2]]
    # A class token or a padding token has a row of zeros.
    blank = [i + 1 for i, row in enumerate(table[:3]) if not _floats(row).any()]
    for start in (0, *blank[-1:]):
        rows = table[start:]
        if len(rows) < 4 or _frequencies(_corner(rows[:4]), 0) is None:
            continue
        if start:
            yield [rows]
        for height in range(4, len(rows) // 4 + 1):
            if len(rows) % height == 0:
                yield [rows.reshape(height, -1, rows.shape[1])]  # the patches of an image


def _is_waves(x: Array) -> bool:
    """Whether each feature, on the last axis, is a sinusoid along the others, with various frequencies."""
    for axis in range(x.ndim - 1):
        if x.shape[axis] < 4 or _frequencies(np.moveaxis(_corner(x), axis, 0), 0) is None:
            return False
    is_varied = False
    for axis, length in enumerate(x.shape[:-1]):
        rows, stride = np.moveaxis(x, axis, 0), max(1, (length - 1) // (_ROWS - 1))
        for sample, last in ((rows[:_ROWS], _ROWS), (rows[-_ROWS:], length), (rows[::stride], length)):
            if (found := _frequencies(_floats(sample), last)) is None:
                return False
            is_varied |= found.size > 0 and bool(found.max() > 0.1 and found.min() < 0.7 * found.max())
    return is_varied


def _frequencies(rows: _Floats, last: int) -> _Floats | None:
    """The frequencies of the columns that are not near zero, or None if a column is not a sinusoid.

    A sinusoid of frequency w, whatever its phase, has x[p - 1] + x[p + 1] = 2 cos(w) x[p]. The angles were
    rounded too, the more so the later the `last` position.
    """
    rows = rows.reshape(len(rows), -1)
    middle, around, size = rows[1:-1], rows[:-2] + rows[2:], np.abs(rows).max()
    tolerance = size * (4 * _rounding(rows) + last * 2.0**-20)
    factors = np.clip((middle * around).sum(0) / np.maximum(np.square(middle).sum(0), 1e-300), -2, 2)
    if not (np.isfinite(size) and np.abs(around - factors * middle).max() <= tolerance):
        return None
    return _floats(np.arccos(factors[np.abs(middle).max(0) > 4 * tolerance] / 2))
