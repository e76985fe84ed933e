"""Convolutions as one matrix product, which is XLA's fastest kernel on CPU."""

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.rewrite.cpu.windows import copied_windows, pad_space


def _times_kernel(rows: Value, kernel: Value, shape: core.Shape) -> Value:
    """The matrix has a row per output channel, so a 1×1 kernel is used as the file stores it."""
    matrix = core.reshape(core.moveaxis(kernel, -1, 0), (shape[-1], core.product(kernel.shape[:-1])))
    return core.dot(core.reshape(rows, (*shape[:-1], matrix.shape[1])), matrix, ([len(shape) - 1], [1]))


def patches(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    """For windows that do not overlap, such as 1×1 or a vision transformer's patches."""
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
    """Copies each window into a row. It pays for few windows of many channels."""
    rows = copied_windows(op, pad_space(x, op.pads), kernel.shape[:-2], shape[1:-1])
    return _times_kernel(rows, kernel, shape)
