"""The forms of a grouped convolution. On a CPU each is faster than XLA's own."""

from dataclasses import replace
from functools import partial

import numpy as np

from onnx2jax import core
from onnx2jax.core import Conv, Value, dtypes
from onnx2jax.rewrite.cpu.conv_guards import guarded, is_finite
from onnx2jax.rewrite.cpu.windows import Convolve, sum_in_runs, taps

FEW_GROUPS = 4  # more groups would take too long to compile one by one
_MERGED_CHANNELS = 16
_MIN_CHANNELS = 24  # in all groups together; with fewer, merging does not repay its test for NaN


def merge_count(groups: int, inputs: int) -> int:
    """How many narrow groups run as one, because XLA has no fast kernel for a few channels."""
    if inputs == 1 or inputs * groups < _MIN_CHANNELS:
        return 1
    return max((n for n in range(2, _MERGED_CHANNELS // inputs + 1) if groups % n == 0), default=1)


def _merged(op: Conv, kernel: Value) -> tuple[Conv, Value]:
    """The same convolution with fewer groups, each of which has a block-diagonal kernel."""
    inputs, outputs = core.static(kernel.shape[-2:])
    if (count := merge_count(op.groups, inputs)) == 1:
        return op, kernel
    own = np.arange(count * inputs)[:, None] // inputs == np.arange(outputs) // (outputs // op.groups) % count
    repeated = core.concat([kernel] * count, kernel.rank - 2)
    return replace(op, groups=op.groups // count), core.where(core.constant(own, dtypes.BOOL), repeated, 0)


def by_groups(
    op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve, merges: bool
) -> Value:
    """Runs a loop of dense convolutions. Narrow groups are merged, unless a NaN would cross between them."""
    merged, blocks = _merged(op, kernel) if merges else (op, kernel)
    y = _in_a_loop(merged, x, blocks, shape, convolve)
    if merged == op:
        return y
    apart = partial(_in_a_loop, op, core.stop_gradient(x), core.stop_gradient(kernel), shape, convolve)
    return core.with_gradient(guarded(is_finite(x), y, apart), y)


def _in_a_loop(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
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


def side_by_side(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
    """Runs a dense convolution for each of a few groups, with no loop, so each kernel is prepared once."""
    parts = (core.split(y, [y.shape[-1] // op.groups] * op.groups, -1) for y in (x, kernel))
    return core.concat([convolve(replace(op, groups=1), *pair) for pair in zip(*parts, strict=True)], -1)


def by_vectors_of_groups(op: Conv, x: Value, kernel: Value, shape: core.Shape) -> Value:
    """Computes many groups of very few channels by shifted multiply-adds, with the groups as last axis."""
    *window, inputs, _ = core.static(kernel.shape)
    x = core.moveaxis(core.reshape(x, (*x.shape[:-1], op.groups, inputs)), -2, -1)
    x = core.stored(core.pad(core.stored(x), [(0, 0), *op.pads, (0, 0), (0, 0)]))
    counts = (*shape[:-1], 1, op.groups)
    views = taps(x, (1, *window, inputs, 1), (1, *op.strides, 1, 1), (1, *op.dilations, 1, 1), counts)
    rows = core.moveaxis(core.reshape(kernel, (-1, op.groups, shape[-1] // op.groups)), 1, 2)
    y = sum_in_runs([view * row for view, row in zip(views, core.unstack(rows), strict=True)], inputs)
    return core.reshape(core.moveaxis(core.stored(y), -2, -1), shape)
