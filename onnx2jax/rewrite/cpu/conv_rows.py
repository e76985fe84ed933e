"""A convolution of a few channels, such as a network's first, as one of a single channel.

With the pixels of a row joined end to end, a row of a window is one run, which XLA's kernel sums fastest.
"""

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.rewrite.cpu.costs import SMALL_CHANNELS
from onnx2jax.rewrite.cpu.windows import pad_space


def computed_outputs(outputs: int, lanes: int) -> int:
    """The number of output channels to compute, with spare ones where XLA's fast kernel needs more."""
    return outputs if outputs > SMALL_CHANNELS else SMALL_CHANNELS + lanes


def by_joined_rows(op: Conv, x: Value, kernel: Value, shape: core.Shape, lanes: int) -> Value:
    """Convolves an image with its channels merged into its rows. It needs no dilation along the rows."""
    x, outputs = core.stored(pad_space(x, op.pads)), int(shape[-1])
    joined = Conv((op.strides[0], op.strides[1] * int(x.shape[-1])), (op.dilations[0], 1), ((0, 0), (0, 0)))
    kernel = core.reshape(kernel, (kernel.shape[0], -1, 1, outputs))
    kernel = core.pad_axis(kernel, 3, 0, computed_outputs(outputs, lanes) - outputs)
    return core.apply(joined, core.reshape(x, (*x.shape[:2], -1, 1)), kernel)[..., :outputs]
