"""The two gradients of a convolution, in forms that are fast on CPU.

JAX's own are convolutions in unusual layouts, which XLA may run as scalar loops, and the gradient of
shifted slices is a sum of padded copies. These are an ordinary convolution, and a product for each tap.
"""

from onnx2jax import core
from onnx2jax.core import Conv, Graph, Value, dtypes
from onnx2jax.rewrite.cpu.conv_transpose import by_phases
from onnx2jax.rewrite.cpu.windows import Convolve, copied_windows, pad_space

_FEW_CHANNELS = 4


def with_fast_gradients(op: Conv, x: Value, kernel: Value, y: Value, convolve: Convolve) -> Value:
    """Attaches the fast gradients to `y`, the result of `op` on `x` and `kernel`.

    The convolution must be dense, or depthwise with one output for each channel.
    """
    g, image, weights = (core.parameter(value.type) for value in (y, x, kernel))
    gradients = core.Bilinear(
        op,
        lambda: Graph((g, weights), (_by_input(op, image.shape, g, weights, convolve),)),
        lambda: Graph((g, image), (_by_kernel(op, weights.shape, g, image),)),
    )
    return core.apply(gradients, y, x, kernel)


def _by_input(op: Conv, shape: core.Shape, g: Value, kernel: Value, convolve: Convolve) -> Value:
    space = range(len(op.strides))
    reaches = [(kernel.shape[i] - 1) * op.dilations[i] for i in space]
    lengths = [(g.shape[i + 1] - 1) * op.strides[i] + 1 for i in space]
    crops = [(low, lengths[i] + reaches[i] - low - shape[i + 1]) for i, (low, _) in enumerate(op.pads)]
    if op.groups == 1:
        kernel = core.moveaxis(kernel, -1, -2)
        if max(op.strides) > 1 == max(op.dilations):
            return by_phases(core.ConvTranspose(op.strides, op.dilations, tuple(crops)), g, kernel, convolve)
    for axis, stride in enumerate(op.strides, 1):  # put zeros between the pixels
        spaced = core.pad_axis(core.unsqueeze(g, axis + 1), axis + 1, 0, stride - 1)
        g = core.reshape(spaced, core.replaced(g.shape, axis, g.shape[axis] * stride))
    pads = [(reaches[i] - low, reaches[i] - high - op.strides[i] + 1) for i, (low, high) in enumerate(crops)]
    g = pad_space(g, [(core.min_size(low, 0), core.min_size(high, 0)) for low, high in pads])
    padding = tuple((core.max_size(low, 0), core.max_size(high, 0)) for low, high in pads)
    return convolve(
        Conv((1,) * len(pads), op.dilations, padding, op.groups), g, core.stored(core.reverse(kernel, space))
    )


def _by_kernel(op: Conv, shape: core.Shape, g: Value, x: Value) -> Value:
    window, pixels = shape[:-2], range(g.rank - 1)
    x = pad_space(x, op.pads)
    rows = core.moveaxis(g, -1, 0)
    if op.groups == 1 and shape[-2] <= _FEW_CHANNELS:  # a tap is too narrow for a product of its own
        columns = copied_windows(op, x, window, g.shape[1:-1])
        return core.reshape(core.moveaxis(core.dot(rows, columns, (range(1, g.rank), pixels)), 0, 1), shape)

    def one_tap(index: Value) -> list[Value]:
        view = x
        for i, (stride, dilation) in enumerate(zip(op.strides, op.dilations, strict=True)):
            start = core.binary("rem", index / core.product(window[i + 1 :]), window[i]) * dilation
            count = g.shape[i + 1]
            view = core.narrow(
                core.dynamic_slice(view, i + 1, start, (count - 1) * stride + 1), i + 1, 0, count, stride
            )
        if op.groups > 1:
            return [core.reduce_sum(view * g, pixels)[:, None]]
        return [core.dot(rows, view, (range(1, g.rank), pixels))]

    count = core.product(window)
    (taps,) = core.scan(one_tap, [], [core.iota(count, dtypes.INT32)], count, recompute=True)
    return core.reshape(core.moveaxis(taps, 1, 2), shape)
