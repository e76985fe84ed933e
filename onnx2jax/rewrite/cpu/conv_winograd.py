"""Winograd's method, which needs `span` products for a tile of `span + 1 - taps` results along an axis.

With a kernel of 3 and a span of 6 that halves the arithmetic, for each axis that it is used on. Rounding
errors are a few times those of the direct sum. They spread over a whole tile, as a NaN does, so an image
with a pixel that is not finite, or is far larger than another, gets the direct sum instead.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.rewrite.cpu.conv_guards import guarded, is_even
from onnx2jax.rewrite.cpu.windows import Convolve, pad_space

SPAN = 6
_POINTS = np.array([0, 1, -1, 2, -0.5])  # and infinity; these keep the errors small


def _powers(count: int, span: int = SPAN) -> Array:
    """The matrix that evaluates a polynomial of `count` coefficients at each of `span` points."""
    return np.vstack([np.vander(_POINTS[: span - 1], count, increasing=True), np.eye(count)[-1]])


def _mixed(factors: Array, xs: Sequence[Value]) -> Value:
    """A weighted sum of the `xs`. The factors are data, so that XLA compiles one loop for all six points."""
    scalars = core.unstack(core.stored(core.constant(factors, xs[0].dtype)))
    return reduce(Value.__add__, (x * scalar for x, scalar in zip(xs, scalars, strict=True)))


def _where_safe(
    op: Conv, x: Value, kernel: Value, spare: Sequence[core.Size], tiled: Callable[[Value], Value]
) -> Value:
    """Applies `tiled` to the padded image if Winograd's method is safe for it, and else convolves directly.

    The image is padded by `spare` more pixels at the end of each axis, to fill the last tiles.
    """
    real = tuple(slice(low, low + size) for (low, _), size in zip(op.pads, x.shape[1:], strict=False))
    pads = [(low, high + more) for (low, high), more in zip(op.pads, spare, strict=True)]
    counts = op.infer(x.type, kernel.type).shape[:-1]
    x = core.stored(pad_space(x, pads))

    def direct() -> Value:
        return core.apply(replace(op, pads=((0, 0),) * len(pads)), x, kernel)[tuple(map(slice, counts))]

    return guarded(is_even(x, real), tiled(x), direct)


def by_row_tiles(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
    """Uses Winograd's method on the first spatial axis: stride 1, no dilation and fewer than SPAN taps.

    Each product is a convolution over the other axes, so a large image is copied less than by square tiles.
    """
    spare = -shape[1] % (SPAN + 1 - kernel.shape[0]), *[0] * len(op.pads[1:])
    return _where_safe(op, x, kernel, spare, partial(_row_tiles, op, kernel, shape, convolve))


def _row_tiles(op: Conv, kernel: Value, shape: core.Shape, convolve: Convolve, x: Value) -> Value:
    batch, height, *rest = shape
    taps = int(kernel.shape[0])
    tile = SPAN + 1 - taps
    count = core.ceil_div(height, tile)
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


def _spread(factors: Array, xs: Sequence[Value], axis: int) -> Value:
    """Weighted sums of the `xs`, one for each row of `factors`, stacked along a new axis."""
    columns = core.unstack(core.stored(core.constant(factors.T, xs[0].dtype)))
    terms = (
        core.unsqueeze(x, axis) * core.along(column, axis, x.rank + 1)
        for x, column in zip(xs, columns, strict=True)
    )
    return reduce(Value.__add__, terms)


def by_square_tiles(op: Conv, x: Value, kernel: Value, shape: core.Shape, span: int) -> Value:
    """Uses Winograd's method on both axes of an image: stride 1, no dilation and fewer than `span` taps.

    All products are then one batch of matrix products.
    """
    spare = [-size % (span + 1 - taps) for size, taps in zip(shape[1:3], kernel.shape[:2], strict=True)]
    return _where_safe(op, x, kernel, spare, partial(_square_tiles, kernel, shape, span))


def _square_tiles(kernel: Value, shape: core.Shape, span: int, x: Value) -> Value:
    (batch, *result, outputs), window = core.static(shape), core.static(kernel.shape[:2])
    tiles = [span + 1 - taps for taps in window]
    down, across = counts = [-(-size // tile) for size, tile in zip(result, tiles, strict=True)]
    mixes = np.linalg.inv(_powers(span, span)).T
    for axis, count, tile in zip((1, 3), counts, tiles, strict=True):
        x = core.stored(_spread(mixes, [core.narrow(x, axis, i, count, tile) for i in range(span)], 0))

    # From here the first axis counts the points across, and the second those down.
    powers = np.einsum("ai,bj->baij", *(_powers(taps, span) for taps in window)).reshape(span**2, -1)
    kernels = core.constant(powers, x.dtype) @ core.reshape(kernel, (powers.shape[1], -1))
    y = core.reshape(x, (span**2, -1, x.shape[-1])) @ core.reshape(kernels, (span**2, -1, outputs))
    y = core.reshape(core.stored(y), (span, span, batch, down, across, outputs))
    y = core.stored(_spread(_powers(tiles[1], span).T, core.unstack(y), 4))
    y = _spread(_powers(tiles[0], span).T, core.unstack(core.reshape(y, (span, batch, down, -1, outputs))), 2)
    return core.reshape(y, (batch, down * tiles[0], -1, outputs))[:, : result[0], : result[1]]
