"""Random graphs of 64-bit integers, whose values lie on both sides of the 32-bit limits."""

import random

import numpy as np

from onnx2jax import core
from onnx2jax.core import TensorType, dtypes
from onnx2jax.core.dtypes import BOOL, INT8, INT32, INT64, UINT32, UINT64

LENGTH = 4
EDGES = [0, 1, 2, 3, 31, 32, 127, 1000, 46341, 2**24, 2**29, 2**30, 2**31 - 1, 2**31, 2**32, 2**62, 2**63 - 1]
INPUT_TYPES = [BOOL, INT8, np.dtype(np.int16), INT32, INT32, UINT32, INT64]


def number(draw, dtype):
    low, high = dtypes.finite_range(dtype)
    return min(max(draw.choice(EDGES) * draw.choice([1, 1, -1]) + draw.choice([-1, 0, 0, 1]), low), high)


def array(draw, dtype):
    return np.array([number(draw, dtype) for _ in range(LENGTH)], dtype)


class Builder:
    """Adds vectors of one type to a pool. Without `in_jax` it keeps to the ops that NumPy can evaluate."""

    def __init__(self, draw, pool, in_jax):
        self.draw, self.pool, self.in_jax, self.dtype = draw, list(pool), in_jax, pool[0].dtype

    def pick(self):
        if self.draw.random() < 0.3:
            return core.full([LENGTH], number(self.draw, self.dtype), self.dtype)
        return self.draw.choice(self.pool if self.draw.random() < 0.5 else self.pool[-3:])

    def condition(self, x=None):
        pair = [self.pick() if x is None else x, self.pick()]
        self.draw.shuffle(pair)
        result = core.compare(self.draw.choice(["lt", "le", "eq", "ne"]), *pair)
        if self.draw.random() < 0.3:
            result = core.binary(self.draw.choice(["and", "or", "xor"]), result, self.condition(x))
        return ~result if self.draw.random() < 0.3 else result

    def grow(self, count, depth=0):
        for _ in range(count):
            nests = self.in_jax and depth < 2 and self.draw.random() < 0.25
            y = self.control(depth) if nests else self.plain()
            self.pool.append(core.broadcast_to(core.convert(y, self.dtype), [LENGTH]))
        return self.pool[-1]

    def plain(self):
        draw, a, b = self.draw, self.pick(), self.pick()
        place = core.clip(b, 0, LENGTH - 1)
        options = [
            *[lambda: core.binary(draw.choice(["add", "sub", "mul", "min", "max", "and", "or", "xor"]), a, b)]
            * 6,
            lambda: core.binary(draw.choice(["div", "rem"]), a, core.where(core.equal(b, 0), 7, b)),
            lambda: core.binary(draw.choice(["div", "rem"]), a, number(draw, self.dtype) or 1),
            lambda: core.unary(draw.choice(["neg", "abs", "sign", "not"]), a),
            lambda: core.clip(a, *sorted(number(draw, self.dtype) for _ in range(2))),
            lambda: core.where(self.condition(a), a, b),
            lambda: core.where(self.condition(a), b, a),
            self.condition,
            lambda: core.convert(a, draw.choice([*INPUT_TYPES, UINT64])),
            lambda: core.convert(a, dtypes.FLOAT64) < 2.0**31,
            lambda: core.convert(core.reduce(draw.choice(["sum", "prod", "min", "max"]), a), self.dtype),
            lambda: core.cumulative(draw.choice(["sum", "prod"]), a, 0),
            lambda: core.integer_pow(a, draw.choice([0, 2, 3])),
            lambda: core.concat([a[1:], b[:1]], 0),
            lambda: core.pad_axis(a[1:], 0, 1, 0, b[0]),
            lambda: core.gather(a, [place]),
            lambda: core.scatter(a, [place[:1]], self.pick()[:1]),
            lambda: core.iota(LENGTH, self.dtype) * a,
        ]
        if self.in_jax:
            options += [
                lambda: core.binary(draw.choice(["div", "rem", "shift_left", "shift_right"]), a, b),
                lambda: core.binary(
                    draw.choice(["shift_left", "shift_right"]), a, b & draw.choice([3, 31, 63])
                ),
                lambda: core.scatter(a, [b], self.pick(), mode=draw.choice(["add", "mul", "min", "max"])),
                lambda: core.is_nan(core.gather(core.convert(a, dtypes.FLOAT32), [b])),
                lambda: core.dynamic_update(a, 0, place[0], core.dynamic_slice(b, 0, place[1], 2)),
                lambda: core.convert(core.convert(a, dtypes.FLOAT32) * 1.5, self.dtype),
                lambda: draw.choice([core.argmax, core.argmin])(a, 0),
                lambda: draw.choice(core.top_k(a, LENGTH)),
                lambda: draw.choice(core.sort([a, b], 0)),
                lambda: core.cumulative("max", a, 0),
            ]
        return draw.choice(options)()

    def inner(self, depth, *own):
        return Builder(self.draw, [*self.pool, *own], True).grow(self.draw.randint(1, 2), depth + 1)

    def next_state(self, depth, x, *others):
        step = self.draw.choice([1, -1, 2**28, 2**29, 2**30, 2**62]) % 2**64
        moved = x + core.constant(np.uint64(step), self.dtype)
        return self.draw.choice(
            [
                lambda: moved,
                lambda: core.where(self.condition(x), moved, self.draw.choice([x, self.pick()])),
                lambda: core.cond(self.condition()[0], lambda: [moved], lambda: [x])[0],
                lambda: x - self.inner(depth, *others),
                lambda: self.inner(depth, *others, x),
            ]
        )()

    def control(self, depth):
        def step(x, y, row):
            return [self.next_state(depth, x, y), self.next_state(depth, y, x), x[0] + row]

        def trip(go, count, x):
            return [
                (later := count + 1) < 3,
                later,
                self.next_state(depth, x, count + core.iota(LENGTH, x.dtype)),
            ]

        def side():
            return [self.inner(depth)]

        start = [self.condition()[0], core.constant(0, self.dtype), self.pick()]
        return self.draw.choice(
            [
                lambda: core.cond(self.condition()[0], side, side)[0],
                lambda: self.draw.choice(core.scan(step, [self.pick(), self.pick()], [self.pick()], LENGTH)),
                lambda: self.draw.choice(core.while_loop(trip, start)[1:]),
            ]
        )()


def random_graph(seed, in_jax):
    """A graph, and a function that draws its inputs."""
    draw = random.Random(seed)
    dtype = draw.choice([INT64, INT64, INT64, UINT64])
    inputs = tuple(core.parameter(TensorType(draw.choice(INPUT_TYPES), (LENGTH,))) for _ in range(3))
    builder = Builder(draw, [core.convert(x, dtype) for x in inputs], in_jax)
    builder.grow(12)
    return core.Graph(inputs, tuple(builder.pool[3:])), lambda: [array(draw, x.dtype) for x in inputs]
