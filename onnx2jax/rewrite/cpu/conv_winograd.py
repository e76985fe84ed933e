"""Winograd's method along the first spatial axis: six products for a tile of rows.

With a kernel 3 high a tile has 4 rows, so this halves the arithmetic. Each product is a convolution
over the other axes, and the transforms are loops over whole rows. To transform a second axis would
cost more in copies than it saves. Rounding errors are a few times those of the direct sum, and a NaN
or an infinity makes NaN of all rows of its tile.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.rewrite.cpu.windows import Convolve, pad_space

_POINTS = np.array([0, 1, -1, 2, -0.5])  # and infinity; these keep the errors small
SPAN = len(_POINTS) + 1


def _powers(count: int) -> Array:
    """Evaluates a polynomial of `count` coefficients at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _mixed(factors: Array, xs: Sequence[Value]) -> Value:
    """The factors are data and not code, so that XLA compiles one loop for all six points."""
    scalars = core.unstack(core.stored(core.constant(factors, xs[0].dtype)))
    return reduce(Value.__add__, (x * scalar for x, scalar in zip(xs, scalars, strict=True)))


def by_tiles(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
    """For stride 1, no dilation and a kernel of fewer than SPAN rows, all on the first spatial axis."""
    batch, height, *rest = shape
    taps = int(kernel.shape[0])
    tile = SPAN + 1 - taps
    count, (low, high) = core.ceil_div(height, tile), op.pads[0]
    x = core.stored(pad_space(x, [(low, high + count * tile - height), *op.pads[1:]]))
    rows = [core.narrow(x, 1, i, count, tile) for i in range(SPAN)]
    kernels = core.constant(_powers(taps), x.dtype) @ core.reshape(kernel, (taps, -1))
    inner = Conv(op.strides[1:], op.dilations[1:], ((0, 0),) * len(op.pads[1:]), op.groups)
    terms = []
    for i, factors in enumerate(np.linalg.inv(_powers(SPAN)).T):
        mixed = core.reshape(core.stored(_mixed(factors, rows)), (batch * count, *x.shape[2:]))
        weights = core.reshape(kernels[i], kernel.shape[1:])
        product = convolve(inner, mixed, weights) if inner.strides else mixed @ weights
        shares = core.constant(_powers(tile)[i].reshape(tile, *(1,) * len(rest)), x.dtype)
        terms.append(product[:, None] * shares)
    return core.reshape(sum(terms[1:], terms[0]), (batch, count * tile, *rest))[:, :height]
