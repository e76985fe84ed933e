"""A grouped convolution as a loop of dense ones, which on CPU is up to twice as fast as XLA's own."""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Conv, Value, dtypes
from onnx2jax.rewrite.windows import Convolve


def by_groups(op: Conv, x: Value, kernel: Value, shape: core.Shape, convolve: Convolve) -> Value:
    inputs, outputs, channels = kernel.shape[-2], shape[-1] // op.groups, x.rank - 1
    kernels = core.moveaxis(core.reshape(kernel, (*kernel.shape[:-1], op.groups, outputs)), -2, 0)

    def one_group(y: Value, group: Value, weights: Value) -> list[Value]:
        part = convolve(
            replace(op, groups=1), core.dynamic_slice(x, channels, group * inputs, inputs), weights
        )
        return [core.dynamic_update(y, channels, group * outputs, part)]

    xs = [core.iota(op.groups, dtypes.INT32), kernels]
    return core.scan(one_group, [core.full(shape, 0, x.dtype)], xs, op.groups)[0]
