"""Sliding windows as slices, for the strategies that are built on them."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, Size, Value, dtypes
from onnx2jax.core.dtypes import Array

# How a strategy that is built on other convolutions computes those.
Convolve: TypeAlias = Callable[[Conv, Value, Value], Value]


def pad_space(x: Value, pads: Sequence[tuple[Size, Size]]) -> Value:
    return core.pad(x, [(0, 0), *pads, (0, 0)])


def taps(
    x: Value, window: Sequence[Size], strides: Sequence[int], dilations: Sequence[int], counts: Sequence[Size]
) -> Iterator[Value]:
    """Yields a slice of `x` for each position in the window: what each of `counts` windows sees there.

    The sequences have an entry for every axis of `x`.
    """
    for position in itertools.product(*map(range, window)):
        starts = tuple(i * dilation for i, dilation in zip(position, dilations, strict=True))
        yield core.apply(core.Slice(starts, tuple(counts), tuple(strides)), x)


def sum_in_runs(terms: Sequence[Value], length: int) -> Value:
    """Adds up each run of terms on its own, so that a loop's additions do not all wait for each other."""
    runs = (reduce(Value.__add__, terms[i : i + length]) for i in range(0, len(terms), length))
    return reduce(Value.__add__, runs)


def _window_positions(
    space: Sequence[Size],
    window: Sequence[Size],
    strides: Sequence[int],
    dilations: Sequence[int],
    counts: Sequence[Size],
) -> Array:
    """The indices of each window's pixels in the flattened `space`, as [windows, positions in a window]."""
    corners, offsets = np.zeros(1, np.int32), np.zeros(1, np.int32)
    for size, width, stride, dilation, count in zip(space, window, strides, dilations, counts, strict=True):
        corners = np.add.outer(corners * int(size), np.arange(int(count)) * stride).ravel()
        offsets = np.add.outer(offsets * int(size), np.arange(int(width)) * dilation).ravel()
    return np.add.outer(corners, offsets)


def copied_windows(op: Conv, x: Value, window: Sequence[Size], counts: Sequence[Size]) -> Value:
    """Copies each window of a padded [batch, *space, channels] into a row.

    The result is [batch, *counts, a window's pixels × channels].
    """
    positions = _window_positions(x.shape[1:-1], window, op.strides, op.dilations, counts)
    pixels = core.reshape(core.stored(x), (x.shape[0], core.product(x.shape[1:-1]), x.shape[-1]))
    copies = core.gather(pixels, [core.constant(positions, dtypes.INT32)], 1, in_range=True)
    return core.reshape(core.stored(copies), (x.shape[0], *counts, core.product(window) * x.shape[-1]))
