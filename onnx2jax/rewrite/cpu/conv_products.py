"""Convolutions as one matrix product, which is XLA's fastest kernel on CPU."""

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.rewrite.cpu.windows import copied_windows, pad_space, sum_in_runs, taps


def _times_kernel(rows: Value, kernel: Value, shape: core.Shape) -> Value:
    """Multiplies rows, each of which holds a window, by the kernel as a matrix.

    The matrix has a row per output channel, so a 1×1 kernel is used as the file stores it.
    """
    length = core.product(kernel.shape[:-1])
    rows = core.reshape(rows, (*shape[:-1], length))
    # A kernel that is an input, such as one group's in a loop, would be transposed each time.
    if isinstance(kernel.op, core.Parameter):
        return rows @ core.reshape(kernel, (length, shape[-1]))
    matrix = core.reshape(core.moveaxis(kernel, -1, 0), (shape[-1], length))
    return core.dot(rows, matrix, ([len(shape) - 1], [1]))


def patches(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    """Convolves by one product where windows do not overlap, as with 1×1 or a transformer's patches."""
    x, split = pad_space(x, op.pads), [x.shape[0]]
    for axis, (width, stride, count) in enumerate(
        zip(kernel.shape, op.strides, shape[1:-1], strict=False), 1
    ):
        x = core.narrow(x, axis, 0, count * width, stride if width == 1 else 1)
        split += count, width
    rank = len(split) + 1
    if core.product(kernel.shape[:-2]) != 1:
        x = core.transpose(
            core.reshape(x, (*split, x.shape[-1])), [0, *range(1, rank - 1, 2), *range(2, rank, 2), -1]
        )
    return _times_kernel(x, kernel, shape)


def im2col(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    """Copies each window into a row, and multiplies by the kernel. It suits few windows of many channels."""
    rows = copied_windows(op, pad_space(x, op.pads), kernel.shape[:-2], shape[1:-1])
    return _times_kernel(rows, kernel, shape)


def by_taps(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    """Multiplies each pixel by all taps, and then adds up shifted slices of that.

    The product is as many times wider as there are taps, which suits groups and other narrow results.
    """
    *window, inputs, _ = core.static(kernel.shape)
    x = core.moveaxis(core.reshape(x, (*x.shape[:-1], op.groups, inputs)), -2, 0)
    x = core.stored(core.pad(x, [(0, 0), (0, 0), *op.pads, (0, 0)]))
    outputs = shape[-1] // op.groups
    matrices = core.transpose(core.reshape(kernel, (-1, inputs, op.groups, outputs)), (2, 1, 0, 3))
    y = core.reshape(x, (op.groups, -1, inputs)) @ core.reshape(matrices, (op.groups, inputs, -1))
    y = core.reshape(core.stored(y), (*x.shape[:-1], -1, outputs))
    counts = (op.groups, *shape[:-1], *y.shape[-2:])
    views = taps(y, (1, 1, *window, 1, 1), (1, 1, *op.strides, 1, 1), (1, 1, *op.dilations, 1, 1), counts)
    total = sum_in_runs([view[..., i, :] for i, view in enumerate(views)], window[-1])
    return core.reshape(core.moveaxis(total, 0, -2), shape)
