"""A 3×3 convolution by Winograd's F(4×4, 3×3): 36 multiplications for each 4×4 outputs instead of 144.

Both transforms are matrix products too, so they cost little beside many channels. Rounding errors
are a few times those of the direct sum, and a NaN reaches its whole tile.
"""

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.rewrite.windows import pad_space, stored, take_pixels, window_positions

TILE = 4
_SPAN = TILE + 2
_POINTS = np.array([0, 1, -1, 2, -0.5])  # and infinity; these keep the errors small


def _powers(count: int) -> Array:
    """Evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _both_axes(matrix: Array, like: Value) -> Value:
    return core.constant(np.kron(matrix, matrix), like.dtype)


def winograd(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    batch, height, width, outputs = shape
    inputs, counts = x.shape[-1], [core.ceil_div(size, TILE) for size in (height, width)]
    spare = [count * TILE - size for count, size in zip(counts, (height, width), strict=True)]
    x = pad_space(x, [(low, high + extra) for (low, high), extra in zip(op.pads, spare, strict=True)])
    positions = window_positions(x.shape[1:-1], (_SPAN, _SPAN), (TILE, TILE), (1, 1), counts)
    tiles = stored(core.moveaxis(take_pixels(x, positions.T), 1, 0))
    spread = _both_axes(np.linalg.inv(_powers(_SPAN)).T.round(12), x) @ core.reshape(tiles, (_SPAN**2, -1))
    products = core.reshape(spread, (_SPAN**2, -1, inputs)) @ transformed_kernel(kernel)
    y = _both_axes(_powers(TILE).T, x) @ core.reshape(products, (_SPAN**2, -1))
    y = core.transpose(core.reshape(y, (TILE, TILE, batch, *counts, outputs)), (2, 3, 0, 4, 1, 5))
    return core.reshape(y, (batch, counts[0] * TILE, counts[1] * TILE, outputs))[:, :height, :width]


def transformed_kernel(kernel: Value) -> Value:
    spread = _both_axes(_powers(3), kernel) @ core.reshape(kernel, (9, -1))
    return core.reshape(spread, (_SPAN**2, *kernel.shape[2:]))
