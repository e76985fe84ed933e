"""Random float16 graphs on activations up to 1,000, whose squares and scores do not fit in float16."""

import math

import numpy as np

from tests.differential import graphs, halves
from tests.differential.case import exclude
from tests.differential.graphs import Tensor, constant, made, weight


def _input(c, shape):
    return Tensor(c.operand(c.values(shape, "float16").astype(np.float32), constant=False), tuple(shape))


def _number(c, value):
    return c.operand(np.float32(value), constant=True)


def _statistic(c, name, x, axes):
    shape = [1 if axis in axes else n for axis, n in enumerate(x.shape)]
    is_operand = c.opset >= 18 or name == "ReduceSum"
    return made(c, shape, name, x, constant(c, axes) if is_operand else None, axes=axes)


def _square(c, x):
    return made(c, x.shape, "Pow", x, _number(c, 2)) if c.chance() else made(c, x.shape, "Mul", x, x)


def spelled_norm(c, x):
    """LayerNorm, RMSNorm, InstanceNorm or a division by the length, as exporters write them out."""
    axes = list(range(c.between(1, x.rank - 1), x.rank))
    if c.chance():
        x = made(c, x.shape, "Sub", x, _statistic(c, "ReduceMean", x, axes))
    variance = _statistic(c, c.pick("ReduceMean", "ReduceMean", "ReduceSum"), _square(c, x), axes)
    root = made(c, variance.shape, "Sqrt", made(c, variance.shape, "Add", variance, _number(c, 1e-3)))
    if c.chance():
        y = made(c, x.shape, "Div", x, root)
    else:
        y = made(c, x.shape, "Mul", x, made(c, root.shape, "Reciprocal", root))
    return made(c, x.shape, "Mul", y, weight(c, x.shape[-1:])) if c.chance() else y


def spelled_gelu(c, x):
    cube = made(c, x.shape, "Mul", made(c, x.shape, "Pow", x, _number(c, 3)), _number(c, 0.044715))
    inner = made(c, x.shape, "Mul", made(c, x.shape, "Add", x, cube), _number(c, math.sqrt(2 / math.pi)))
    gate = made(c, x.shape, "Add", made(c, x.shape, "Tanh", inner), _number(c, 1))
    return made(c, x.shape, "Mul", made(c, x.shape, "Mul", x, gate), _number(c, 0.5))


def spelled_softmax(c, x):
    axes = [c.between(0, x.rank - 1)]
    powers = made(c, x.shape, "Exp", made(c, x.shape, "Sub", x, _statistic(c, "ReduceMax", x, axes)))
    return made(c, x.shape, "Div", powers, _statistic(c, "ReduceSum", powers, axes))


def up_and_down(c, x):
    """A chain that leaves the range of float16, or its precision, and comes back."""
    amount, (there, back) = _number(c, c.pick(300, 1000)), c.pick(("Mul", "Div"), ("Add", "Sub"))
    return made(c, x.shape, back, made(c, x.shape, there, x, amount), amount)


def scaled_gram(c, x):
    """Products of activations with each other, which fit only once they are scaled."""
    shape = (*x.shape[:-1], x.shape[-2])
    if x.rank == 2:
        return made(c, shape, "Gemm", x, x, transB=1, alpha=2**-10)
    y = made(c, shape, "MatMul", x, graphs.transposed(c, x, [*range(x.rank - 2), x.rank - 1, x.rank - 2]))
    c.unrounded.add(y.name)
    return made(c, shape, "Mul", y, _number(c, 2**-10))


def sharp_attention(c, x):
    """Queries and keys are inputs, so nothing excuses an error in the scores. Keys are nearly alike."""
    exclude(x.rank < 3, "there is no batch")
    keys = c.values([*x.shape[:-2], 1, 4]) * c.pick(3, 30) + c.values([*x.shape[:-1], 4]) / 8
    q = c.values([*x.shape[:-2], c.between(1, 4), 4]) * c.pick(3, 30)
    q, k = (Tensor(c.operand(y, constant=False), y.shape) for y in (q, keys))
    return graphs.attended(c, q, k, x)


_STEPS = (
    *(spelled_norm, spelled_norm, spelled_norm, spelled_gelu, spelled_softmax, up_and_down),
    *(scaled_gram, sharp_attention, graphs.attention, graphs.dense, graphs.dense),
    *(graphs.conv, graphs.conv, graphs.conv_transpose, graphs.pool, graphs.reduce, graphs.along_axis),
    *(graphs.activate, graphs.affine, graphs.batch_norm, graphs.transpose, graphs.concat, graphs.refactor),
)


def half_graph(c):
    shape = [c.between(1, 2), *c.several(c.pick(1, 2, 2, 3, 3), 1, 6)]
    graphs.grow(c, _input(c, shape), c.between(2, 4), _STEPS)
    halves.narrow(c)
