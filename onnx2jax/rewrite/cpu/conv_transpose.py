"""A strided transposed convolution as an ordinary one with a set of channels for each phase.

The plain form convolves the zeros that it puts between input pixels. This one multiplies only the pixels.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Conv, ConvTranspose, Value
from onnx2jax.rewrite.cpu.windows import Convolve


def by_phases(op: ConvTranspose, x: Value, kernel: Value, convolve: Convolve) -> Value:
    """Computes a transposed convolution, of one group and no dilation, as an ordinary one.

    Output i * stride + p, which is in phase p, gets the taps p, p + stride and so on.
    """
    *window, inputs, outputs = core.static(kernel.shape)
    rank, strides = len(window), op.strides
    lengths = [-(-width // stride) for width, stride in zip(window, strides, strict=True)]
    spare = [n * stride - width for n, stride, width in zip(lengths, strides, window, strict=True)]
    split = [size for pair in zip(lengths, strides, strict=True) for size in pair]
    kernel = core.pad(kernel, [*((0, n) for n in spare), (0, 0), (0, 0)])
    kernel = core.reshape(kernel, (*split, inputs, outputs))
    kernel = core.transpose(kernel, [*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2)])
    y = _phases(x, core.reverse(kernel, range(rank)), [n - 1 for n in lengths], spare, convolve)
    batch, *space = y.shape[: rank + 1]
    y = core.transpose(y, [0, *(axis for i in range(1, rank + 1) for axis in (i, rank + i)), -1])
    y = core.reshape(y, (batch, *(n * stride for n, stride in zip(space, strides, strict=True)), outputs))
    crops = [(-low, -high - extra) for (low, high), extra in zip(op.pads, spare, strict=True)]
    return core.pad(y, [(0, 0), *crops, (0, 0)])


def _phases(
    x: Value, kernel: Value, reaches: Sequence[int], short: Sequence[int], convolve: Convolve
) -> Value:
    """Convolves `x` with a kernel of [*taps, inputs, *phases, outputs].

    The result is [batch, *space, *phases, outputs]. Along each axis, the last `short` phases lack the first
    tap. They get a convolution of their own, since a zero in its place would carry a NaN beyond its windows.
    """
    rank = len(reaches)
    for axis, count in enumerate(short):
        if count:
            place, rest = rank + 1 + axis, [0 if i == axis else n for i, n in enumerate(short)]
            whole, others = core.split(kernel, [kernel.shape[place] - count, count], place)
            parts = whole, core.narrow(others, axis, 1, kernel.shape[axis] - 1)
            return core.concat([_phases(x, part, reaches, rest, convolve) for part in parts], place)
    taps, channels = kernel.shape[:rank], kernel.shape[rank + 1 :]
    shape = (x.shape[0], *(size + n for size, n in zip(x.shape[1:-1], reaches, strict=True)), *channels)
    if 0 in taps:
        return core.full(shape, 0, x.dtype)
    op = Conv((1,) * rank, (1,) * rank, tuple((width - 1, n) for width, n in zip(taps, reaches, strict=True)))
    return core.reshape(convolve(op, x, core.reshape(kernel, (*taps, x.shape[-1], -1))), shape)
