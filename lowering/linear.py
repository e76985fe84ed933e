"""Products, convolutions and transforms."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import core
from onnx2jax.core.dtypes import DType
from onnx2jax.lowering import symbolic
from onnx2jax.lowering.context import Context, Lowered, lower
from onnx2jax.lowering.deferred import Deferred, Use

_LARGE_MATRIX = 256  # a matrix of fewer elements gains nothing from `vector_product`


def _channels_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _result_type(op: core.Dot | core.Conv | core.ConvTranspose, context: Context) -> DType | None:
    return None if op.dtype is None else context.dtype(op.dtype)


def _padded(x: jax.Array, pads: Sequence[tuple[int, int]]) -> jax.Array:
    """Pads the spatial axes of a channels-last tensor with zeros. Negative amounts crop."""
    if all(pair == (0, 0) for pair in pads):
        return x
    return lax.pad(x, np.zeros((), x.dtype), [(*pair, 0) for pair in ((0, 0), *pads, (0, 0))])


@lower.register
def _dot(op: core.Dot, context: Context, a: jax.Array, b: jax.Array) -> Lowered:
    if not context.sizes and _result_type(op, context) in (None, a.dtype) and _is_vector_product(op, a, b):
        result: jax.Array = vector_product(op, context.precision, a, b)
        return result
    return lax.dot_general(a, b, (op.contract, op.batch), context.precision, _result_type(op, context))


def _is_vector_product(op: core.Dot, a: jax.Array, b: jax.Array) -> bool:
    free = (
        core.without(x.shape, (*own, *paired))
        for x, own, paired in zip((a, b), op.contract, op.batch, strict=True)
    )
    return a.dtype == np.float32 and 1 in map(core.product, free) and max(a.size, b.size) >= _LARGE_MATRIX


@partial(jax.jit, static_argnums=(0, 1))
def vector_product(op: core.Dot, precision: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Multiplies a matrix and a vector, in the way that is fastest where it is lowered.

    A CPU computes in full float32 at any precision setting, but JAX 0.12 is up to 20 times faster if asked
    for the algorithm F32_F32_F32. A TPU refuses that algorithm.
    """

    def product(use: Use, operands: Sequence[jax.Array]) -> list[jax.Array]:
        by_name = use.platform == "cpu" and operands[0].dtype == np.float32
        chosen = lax.DotAlgorithmPreset.F32_F32_F32 if by_name else precision
        return [lax.dot_general(operands[0], operands[1], (op.contract, op.batch), chosen)]

    return Deferred(product, "cpu")(a, b)[0]


@lower.register
def _conv(op: core.Conv, context: Context, x: jax.Array, kernel: jax.Array) -> Lowered:
    pads = context.pads(op.pads)
    # JAX's convolution takes only numbers. The gradient of 2 taps with a stride of 2 and a pad of 1 would be
    # the transposed convolution that XLA aborts on.
    axes = zip(kernel.shape, op.strides, (low for low, _ in pads), strict=False)
    if any(symbolic.is_symbolic(n) for pair in pads for n in pair) or (2, 2, 1) in axes:
        x, pads = _padded(x, pads), [(0, 0)] * len(pads)
    return lax.conv_general_dilated(
        x,
        kernel,
        op.strides,
        pads,
        rhs_dilation=op.dilations,
        dimension_numbers=_channels_last(x.ndim),
        feature_group_count=op.groups,
        precision=context.precision,
        preferred_element_type=_result_type(op, context),
    )


@lower.register
def _conv_transpose(op: core.ConvTranspose, context: Context, x: jax.Array, kernel: jax.Array) -> Lowered:
    """A convolution of the input, spread out by the strides, with the kernel reversed."""
    *window, inputs, outputs = kernel.shape
    grouped = kernel.reshape(*window, op.groups, inputs // op.groups, outputs).swapaxes(-3, -2)
    kernel = lax.rev(grouped.reshape(*window, inputs // op.groups, op.groups * outputs), range(len(window)))
    reaches = [(size - 1) * dilation for size, dilation in zip(window, op.dilations, strict=True)]
    pads = [(n - low, n - high) for n, (low, high) in zip(reaches, context.pads(op.pads), strict=True)]
    # Cropping is done apart, since not every backend's convolution takes negative padding.
    # So is symbolic padding, which JAX's convolution refuses.
    inner = [
        (n, n) if symbolic.is_symbolic(low) or symbolic.is_symbolic(high) else (max(low, 0), max(high, 0))
        for n, (low, high) in zip(reaches, pads, strict=True)
    ]
    # XLA may take a spread axis with no padding for one of groups, and then aborts on a small image.
    inner = [(1, 1) if pair == (0, 0) and n > 1 else pair for pair, n in zip(inner, op.strides, strict=True)]
    result = lax.conv_general_dilated(
        x,
        kernel,
        (1,) * len(window),
        inner,
        lhs_dilation=op.strides,
        rhs_dilation=op.dilations,
        dimension_numbers=_channels_last(x.ndim),
        feature_group_count=op.groups,
        precision=context.precision,
        preferred_element_type=_result_type(op, context),
    )
    return _padded(result, [(low - a, high - b) for (low, high), (a, b) in zip(pads, inner, strict=True)])


@lower.register
def _fft(op: core.Fft, context: Context, x: jax.Array) -> Lowered:
    result: jax.Array = lax.fft(x, lax.FftType.IFFT if op.inverse else lax.FftType.FFT, x.shape[-1:])
    return result


@lower.register
def _det(op: core.Det, context: Context, x: jax.Array) -> Lowered:
    result: jax.Array = jnp.linalg.det(x.astype(jnp.promote_types(x.dtype, np.float32)))
    return result.astype(x.dtype)
