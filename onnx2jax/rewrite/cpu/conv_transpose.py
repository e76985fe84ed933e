"""A strided transposed convolution as an ordinary one with a set of channels for each phase.

The plain form convolves the zeros that it puts between input pixels. This one multiplies only the pixels.
"""

from onnx2jax import core
from onnx2jax.core import Conv, ConvTranspose, Value
from onnx2jax.rewrite.cpu.windows import Convolve


def by_phases(op: ConvTranspose, x: Value, kernel: Value, convolve: Convolve) -> Value:
    """For one group and no dilation. Output i * stride + p takes kernel positions p, p + stride..."""
    *window, inputs, outputs = kernel.shape
    rank, strides = len(window), op.strides
    lengths = [core.ceil_div(width, stride) for width, stride in zip(window, strides, strict=True)]
    spare = [(0, n * stride - width) for n, stride, width in zip(lengths, strides, window, strict=True)]
    split = [size for pair in zip(lengths, strides, strict=True) for size in pair]
    kernel = core.reshape(core.pad(kernel, [*spare, (0, 0), (0, 0)]), (*split, inputs, outputs))
    kernel = core.transpose(kernel, [*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2)])
    kernel = core.reshape(core.reverse(kernel, range(rank)), (*lengths, inputs, -1))
    y = convolve(Conv((1,) * rank, (1,) * rank, tuple((n - 1, n - 1) for n in lengths)), x, kernel)
    batch, *space, _ = y.shape
    interleaved = [axis for i in range(1, rank + 1) for axis in (i, rank + i)]
    y = core.transpose(core.reshape(y, (batch, *space, *strides, outputs)), [0, *interleaved, -1])
    y = core.reshape(y, (batch, *(n * stride for n, stride in zip(space, strides, strict=True)), outputs))
    crops = [(-low, -high - extra) for (low, high), (_, extra) in zip(op.pads, spare, strict=True)]
    return core.pad(y, [(0, 0), *crops, (0, 0)])
