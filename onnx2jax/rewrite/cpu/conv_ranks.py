"""Convolutions in one or three dimensions as those in two, the only ones with a fast kernel on CPU."""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Conv, Value
from onnx2jax.rewrite.cpu.windows import Convolve, pad_space

_LONG_ROW = 1024


def one_row(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    """Convolves a sequence as an image one pixel high.

    The short sequences of a batch are joined end to end, since XLA's kernel is faster on long rows.
    """
    if x.shape[0] != 1 and op.strides == (1,) and core.at_most(_LONG_ROW, x.shape[1]) is False:
        x = pad_space(x, op.pads)
        row = core.reshape(x, (1, -1, x.shape[-1]))
        y = _as_image(replace(op, pads=((0, x.shape[1] - shape[1]),)), row, kernel)
        return core.reshape(y, (*x.shape[:2], shape[-1]))[:, : shape[1]]
    return _as_image(op, x, kernel)


def _as_image(op: Conv, x: Value, kernel: Value) -> Value:
    flat = Conv((1, *op.strides), (1, *op.dilations), ((0, 0), *op.pads), op.groups)
    return core.squeeze(core.apply(flat, x[:, None], kernel[None]), 1)


def by_planes(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
    """Convolves a volume as a batch of planes, with a convolution for each plane of the kernel."""
    x = pad_space(x, [op.pads[0], *[(0, 0)] * len(op.pads[1:])])
    inner = Conv(op.strides[1:], op.dilations[1:], op.pads[1:], op.groups)
    terms = []
    for i, weights in enumerate(core.unstack(kernel)):
        planes = core.narrow(x, 1, i * op.dilations[0], shape[1], op.strides[0])
        terms.append(convolve(inner, core.stored(core.reshape(planes, (-1, *x.shape[2:]))), weights))
    return core.reshape(sum(terms[1:], terms[0]), shape)
