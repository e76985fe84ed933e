"""Seeded random networks, in which kernels meet each other, share operands and lie between moves.

A smooth network has only continuous steps on floats. A whole one has jumps and other types too, and only
small whole numbers, so that every form of it must give the same bits.
"""

import itertools
import math

import pytest

from onnx2jax import core
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8
from tests.kernels.harness import PROCESSORS, agree, on_each
from tests.kernels.test_products import centred, pick, stored
from tests.rewrite.graphs import tensor

CHANNELS = [1, 3, 8, 10, 16, 17, 24]
MAX_SIZE = 30_000


class Network:
    """Grows a graph of float32 tensors of rank 4. Each step takes one, and gives another."""

    def __init__(self, rng, is_whole):
        self.rng, self.is_whole, self.given, self.names = rng, is_whole, {}, itertools.count()
        self.values = [
            self.input(self.pick(1, 2), self.pick(1, 5, 16), self.pick(8, 15), self.pick(*CHANNELS))
        ]
        steps = [
            self.product,
            self.convolution,
            self.pool,
            self.combined,
            self.moved,
            self.moved,
            self.reduced,
        ]
        steps += [self.quantized, self.half, self.jump] if is_whole else [self.attention, self.curve] * 2
        while len(self.values) < 14:
            y = self.pick(*steps)(self.pick(*self.values[-2:], self.values[-1]))
            if y.size <= MAX_SIZE:
                self.values.append(y)
        self.outputs = list(dict.fromkeys([self.values[-1], self.pick(*self.values[1:])]))

    def pick(self, *options):
        return pick(self.rng, *options)

    def filled(self, x, scale=1.0):
        if self.is_whole:
            self.given[x] = self.rng.integers(0 if x.dtype == UINT8 else -2, 3, x.shape).astype(x.dtype)
        else:
            self.given[x] = (self.rng.standard_normal(x.shape) * scale).astype(x.dtype)
        return x

    def input(self, *shape):
        return self.filled(tensor(*shape))

    def weight(self, *shape, dtype=FLOAT32):
        return self.filled(stored(f"w{next(self.names)}", dtype, *shape), math.prod(shape[:-1]) ** -0.5)

    def tame(self, y):
        return core.clip(y, -9, 9) if self.is_whole else y

    def matrix(self, x, weight):
        axis = self.pick(3, 3, 1)
        return core.moveaxis(
            core.moveaxis(x, axis, -1) @ weight(x.shape[axis], self.pick(*CHANNELS)), -1, axis
        )

    def window(self, x, weight, transposed=False):
        x = self.pick(x, x, core.moveaxis(x, 1, -1))
        taps, strides, channels = self.pick(1, 2, 3, 3), [self.pick(1, 1, 2)] * 2, x.shape[-1]
        groups = self.pick(1, 1, channels, 2 - channels % 2)
        each = 1 if groups == channels > 1 else self.pick(*CHANNELS)
        shape = (channels, each) if transposed else (channels // groups, groups * each)
        pads = [(0, 0) if transposed else (taps // 2, (taps - 1) // 2)] * 2
        return core.conv(x, weight(taps, taps, *shape), strides, (1, 1), pads, groups, transposed=transposed)

    def product(self, x):
        return self.tame(self.matrix(x, self.weight))

    def convolution(self, x):
        y = self.window(x, self.weight, self.pick(False, False, False, True))
        return self.tame(core.unary("floor", y) if self.is_whole else y)  # which asks for whole sums

    def quantized(self, x):
        dtype, kind, has_zero = self.pick(UINT8, INT8), self.pick(UINT8, INT8), self.pick(True, False)

        def weight(*shape):
            codes = self.weight(*shape, dtype=kind)
            return (
                centred(codes, self.weight(shape[-1], dtype=kind)) if has_zero else core.convert(codes, INT32)
            )

        codes = core.convert(x + 9, dtype)
        y = self.pick(self.matrix, self.matrix, self.window)(centred(codes, core.constant(9, dtype)), weight)
        return self.tame(core.convert(y, FLOAT32))

    def half(self, x):
        y = self.matrix(core.convert(x, FLOAT16), lambda *shape: self.weight(*shape, dtype=FLOAT16))
        return core.convert(self.tame(y + self.weight(y.shape[-1], dtype=FLOAT16)), FLOAT32)

    def pool(self, x):
        stride, name = self.pick(1, 2), self.pick("max", "sum")
        op = core.ReduceWindow(
            name, (1, 2, 3, 1), (1, stride, stride, 1), (1,) * 4, ((0, 0), (0, 1), (1, 1), (0, 0))
        )
        return self.tame(core.apply(op, x))

    def combined(self, x):
        shape = [self.pick(1, size) for size in x.shape]
        fitting = [y for y in self.values if all(a in (1, b) for a, b in zip(y.shape, x.shape, strict=True))]
        other = self.pick(self.input(*shape), self.weight(*shape), *fitting[-3:])
        name = self.pick("add", "sub", "mul", "max", "min")
        return self.tame(core.binary(name, *self.pick((x, other), (other, x))))

    def moved(self, x):
        axis, (batch, height, width, channels) = self.pick(1, 2, 3), x.shape
        alike = [y for y in self.values if core.without(y.shape, [axis]) == core.without(x.shape, [axis])]
        start = self.pick(0, x.shape[axis] // 2)
        return self.pick(
            lambda: core.transpose(x, self.rng.permutation(4).tolist()),
            lambda: core.reshape(x, self.pick((batch, 1, -1, channels), (batch, channels, width, height))),
            lambda: x[(slice(None),) * axis + (slice(start, None, self.pick(1, 2)),)],
            lambda: core.concat([x, self.pick(x, *alike)], axis),
            lambda: core.pad_axis(x, axis, 1, self.pick(0, 2), self.pick(0, 1)),
            lambda: core.reverse(x, axis),
        )()

    def reduced(self, x):
        axes = self.pick([3], [3], [1, 2], [2, 3], [1])
        total = core.reduce_sum if self.is_whole else core.reduce_mean
        y = self.pick(total, core.reduce_max, core.reduce_min)(x, axes, keepdims=True)
        return self.tame(self.pick(y, 2 * x - y, 2 * x - y))  # x - y could cancel

    def attention(self, x):
        keys, values = (self.pick(x, x @ self.weight(x.shape[3], x.shape[3])) for _ in range(2))
        scores = x @ core.transpose(keys, (0, 1, 3, 2)) / (2 * x.shape[3])
        self.values.append(weights := core.softmax(scores, -1))
        return weights @ values if scores.size <= MAX_SIZE else self.values.pop()

    def curve(self, x):
        return self.pick(core.tanh(x), x * core.sigmoid(x), core.softmax(x, self.pick(1, 3)), abs(x))

    def jump(self, x):
        return self.pick(core.unary("floor", x / 2), core.where(x < 1, x, -x), core.convert(x > 0, FLOAT32))


@on_each([*PROCESSORS, None])
@pytest.mark.parametrize("is_whole", [False, True], ids=["smooth", "whole"])
def test_networks(processor, is_whole, rng):
    """With no processor it tests the rewrites that XLA alone gets."""
    for _ in range(3):
        network = Network(rng, is_whole)
        agree(processor, *network.outputs, given=network.given, tolerance=0 if is_whole else 2e-4)
