"""A grouped convolution as a loop of dense ones, which on CPU is faster than XLA's own.

Narrow groups are merged, with zeros between them, because XLA has no fast kernel for a few channels.
A NaN or an infinity then makes NaN of the groups that its own is merged with.
"""

from dataclasses import replace

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, Value, dtypes
from onnx2jax.rewrite.cpu.windows import Convolve

_MERGED_CHANNELS = 16
_MIN_CHANNELS = 24  # in all groups; fewer are likely to be raw data, where NaN may mark what is missing


def _merged(op: Conv, kernel: Value) -> tuple[Conv, Value]:
    """The same convolution with fewer groups, each of which has a block-diagonal kernel."""
    inputs, outputs = core.static(kernel.shape[-2:])
    count = max((n for n in range(2, _MERGED_CHANNELS // inputs + 1) if op.groups % n == 0), default=1)
    if count == 1 or inputs == 1 or inputs * op.groups < _MIN_CHANNELS:
        return op, kernel
    own = np.arange(count * inputs)[:, None] // inputs == np.arange(outputs) // (outputs // op.groups) % count
    repeated = core.concat([kernel] * count, kernel.rank - 2)
    return replace(op, groups=op.groups // count), core.where(core.constant(own, dtypes.BOOL), repeated, 0)


def by_groups(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
    op, kernel = _merged(op, kernel)
    inputs, outputs, channels = kernel.shape[-2], shape[-1] // op.groups, x.rank - 1
    kernels = core.moveaxis(core.reshape(kernel, (*kernel.shape[:-1], op.groups, outputs)), -2, 0)

    def one_group(y: Value, group: Value, weights: Value) -> list[Value]:
        part = convolve(
            replace(op, groups=1), core.dynamic_slice(x, channels, group * inputs, inputs), weights
        )
        return [core.dynamic_update(y, channels, group * outputs, core.widen(part))]

    xs = [core.iota(op.groups, dtypes.INT32), kernels]
    start = core.full(shape, 0, dtypes.at_least_float32(x.dtype))  # a 16-bit state would round the result
    return core.convert(core.scan(one_group, [start], xs, op.groups)[0], x.dtype)
