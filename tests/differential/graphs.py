"""Random graphs, in which the rewrites meet each other.

A step takes a tensor and gives a new one of order 1. No step is discontinuous, so rounding errors stay small.
"""

import math
from dataclasses import dataclass

import numpy as np

from tests.differential.case import Excluded, exclude, int64, onnx_type

OPSETS = (13, 14, 17, 18, 21, 23)
_MAX_SIZE = 4000


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]

    @property
    def rank(self):
        return len(self.shape)


def made(c, shape, operator, *operands, **attributes):
    names = (x.name if isinstance(x, Tensor) else x for x in operands)
    return Tensor(c.node(operator, *names, **attributes), tuple(map(int, shape)))


def constant(c, values):
    return c.operand(int64(values), constant=True)


def weight(c, shape, terms=1):
    """Mostly an initializer. It is scaled for a sum of so many `terms`."""
    return c.operand(c.values(shape) / np.float32(math.sqrt(terms)), c.chance(0.85), shape)


def _input(c, shape):
    return Tensor(c.operand(c.values(shape), constant=False), tuple(shape))


def _replaced(shape, axis, *sizes):
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def _size(c, x, axis):
    """The size of an axis as a vector of one element, in the ways that exporters compute it."""
    shape = c.node("Shape", x.name)
    if c.chance():
        return c.node("Slice", shape, constant(c, [axis]), constant(c, [axis + 1]))
    return c.node("Unsqueeze", c.node("Gather", shape, constant(c, axis - x.rank)), constant(c, [0]))


def transposed(c, x, perm):
    return made(c, [x.shape[axis] for axis in perm], "Transpose", x, perm=list(perm))


def _reshaped(c, x, shape):
    return made(c, shape, "Reshape", x, constant(c, shape))


def transpose(c, x):
    return transposed(c, x, c.rng.permutation(x.rank).tolist())


def merge_axes(c, x):
    exclude(x.rank < 3, "two axes must remain")
    axis = c.between(0, x.rank - 2)
    sizes = [_size(c, x, i) for i in range(x.rank)]
    merged = c.node("Mul", *sizes[axis : axis + 2]) if c.chance() else constant(c, [-1])
    target = c.node("Concat", *sizes[:axis], merged, *sizes[axis + 2 :], axis=0)
    shape = (*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    return made(c, shape, "Reshape", x, target)


def split_axis(c, x):
    exclude(x.rank > 4, "the rank would grow too large")
    axis = c.between(0, x.rank - 1)
    factor = c.pick(*(n for n in (1, 2, 2, 3, 3, 4) if x.shape[axis] % n == 0))
    sizes, divisor = [_size(c, x, i) for i in range(x.rank)], constant(c, [factor])
    order = c.pick(1, -1)
    target = c.node(
        "Concat", *_replaced(sizes, axis, *[c.node("Div", sizes[axis], divisor), divisor][::order]), axis=0
    )
    return made(
        c, _replaced(x.shape, axis, *[x.shape[axis] // factor, factor][::order]), "Reshape", x, target
    )


def refactor(c, x):
    """A reshape whose axes do not line up with the old ones."""
    return _reshaped(c, x, c.rng.permutation(x.shape).tolist())


def crop(c, x):
    axis, step = c.between(0, x.rank - 1), c.pick(1, 1, 2, -1, -2)
    middle, size = c.node("Div", _size(c, x, axis), constant(c, [2])), x.shape[axis]
    end = constant(c, [np.iinfo(np.int64).max * np.sign(step)])
    shape = _replaced(x.shape, axis, len(range(size)[size // 2 :: step]))
    return made(c, shape, "Slice", x, middle, end, constant(c, [axis]), constant(c, [step]))


def pad_to_multiple(c, x):
    axis, multiple = c.between(0, x.rank - 1), c.between(2, 4)
    amount = c.node("Mod", c.node("Neg", _size(c, x, axis)), constant(c, [multiple]))
    zeros = [constant(c, [0])] * (2 * x.rank)
    pads = c.node("Concat", *_replaced(zeros, axis + c.pick(0, x.rank), amount), axis=0)
    shape = _replaced(x.shape, axis, x.shape[axis] + -x.shape[axis] % multiple)
    return made(c, shape, "Pad", x, pads, mode=c.pick("constant", "edge"))


def add_positions(c, x):
    size = c.node("Squeeze", _size(c, x, x.rank - 1))
    positions = c.node("Range", constant(c, 0), size, constant(c, 1))
    shares = c.node("Div", *(c.node("Cast", n, to=onnx_type("float32")) for n in (positions, size)))
    return made(c, x.shape, "Add", x, shares)


def gather(c, x):
    axis, count = c.between(0, x.rank - 1), c.between(1, 4)
    indices = c.rng.integers(-x.shape[axis], x.shape[axis], count)
    return made(c, _replaced(x.shape, axis, count), "Gather", x, indices, axis=axis)


def concat(c, x):
    axis = c.between(0, x.rank - 1)
    other = c.pick(x.name, weight(c, x.shape), activate(c, x).name)
    return made(c, _replaced(x.shape, axis, 2 * x.shape[axis]), "Concat", other, x, axis=axis)


def activate(c, x):
    return made(c, x.shape, c.pick("Relu", "Tanh", "Sigmoid", "Neg", "LeakyRelu", "Identity"), x)


def affine(c, x):
    per_channel = [x.shape[1], *[1] * (x.rank - 2)]
    operands = [x, weight(c, c.pick(per_channel, per_channel, c.stretchable(x.shape)))]
    return made(c, x.shape, c.pick("Add", "Mul", "Mul", "Sub"), *operands[:: c.pick(1, -1)])


def batch_norm(c, x):
    variance = c.operand(abs(c.values(x.shape[1:2])) + 1, constant=True)
    return made(c, x.shape, "BatchNormalization", x, *(weight(c, x.shape[1:2]) for _ in range(3)), variance)


def along_axis(c, x):
    axis, name = c.between(0, x.rank - 1), c.pick("Softmax", "LogSoftmax", "CumSum")
    y = made(
        c, x.shape, name, x, constant(c, axis) if name == "CumSum" else None, axis=axis, reverse=c.flag()
    )
    return made(c, x.shape, "Tanh", y) if name == "CumSum" else y


def reduce(c, x):
    name, axis = c.pick("ReduceMean", "ReduceMax"), c.between(0, x.rank - 1)
    keep = x.rank < 3 or c.chance()
    operand = constant(c, [axis]) if c.opset >= 18 else None
    y = made(c, _replaced(x.shape, axis, *[1] * keep), name, x, operand, axes=[axis], keepdims=int(keep))
    return made(c, x.shape, "Expand", y, c.node("Shape", x.name)) if keep and c.chance() else y


def _window(c, x):
    """The attributes of a window that fits `x`, and the spatial shape of the result."""
    exclude(x.rank < 3, "there is no spatial axis")
    kernel, strides = (c.several(x.rank - 2, 1, most) for most in (2 if x.rank > 4 else 3, 2))
    pads = [c.between(0, taps - 1) for taps in kernel * 2]
    room = np.array(x.shape[2:]) + np.reshape(pads, (2, -1)).sum(0) - kernel
    exclude(min(room) < 0, "the window does not fit")
    return {"kernel_shape": kernel, "strides": strides, "pads": pads}, room // strides + 1


def _convolved(c, x, window, space, outputs, group=1):
    shape = [outputs, x.shape[1] // group, *window["kernel_shape"]]
    weights = weight(c, shape, math.prod(shape[1:])), c.maybe(weight(c, [outputs]))
    return made(c, (x.shape[0], outputs, *space), "Conv", x, *weights, group=group, **window)


def conv(c, x):
    group = c.pick(1, 1, x.shape[1])
    y = _convolved(c, x, *_window(c, x), group * c.between(1, 4 if group == 1 else 2), group)
    return c.pick(batch_norm, affine)(c, y) if c.chance() else y


def conv_transpose(c, x):
    window, outputs = _window(c, x)[0], c.between(1, 3)
    space = (np.array(x.shape[2:]) - 1) * window["strides"] + window["kernel_shape"]
    space -= np.reshape(window["pads"], (2, -1)).sum(0)
    exclude(min(space) < 1, "nothing remains")
    w = weight(c, [x.shape[1], outputs, *window["kernel_shape"]], 2 * x.shape[1])
    return made(c, (x.shape[0], outputs, *space), "ConvTranspose", x, w, **window)


def pool(c, x):
    window, space = _window(c, x)
    return made(c, (*x.shape[:2], *space), c.pick("MaxPool", "AveragePool"), x, **window)


def upsample(c, x):
    exclude(x.rank != 4, "it is for images")
    shape = np.multiply(x.shape, [1, 1, *c.several(2, 1, 2)])
    sizes = c.node("Mul", c.node("Shape", x.name), constant(c, shape // x.shape))
    return made(c, shape, "Resize", x, None, None, sizes, mode=c.pick("nearest", "linear"))


def dense(c, x, width=None):
    shape = [x.shape[-1], width or c.between(1, 6)]
    return made(c, (*x.shape[:-1], shape[1]), "MatMul", x, weight(c, shape, shape[0]))


def attended(c, q, k, v):
    swapped = transposed(c, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    scores = made(c, (*q.shape[:-1], k.shape[-2]), "MatMul", q, swapped)
    c.unrounded.add(scores.name)
    scores = made(c, scores.shape, "Div", scores, np.array(q.shape[-1], np.float32))
    if c.chance():
        scores = made(c, scores.shape, "Add", scores, c.values(c.stretchable(scores.shape)))
    return made(c, (*q.shape[:-1], v.shape[-1]), "MatMul", made(c, scores.shape, "Softmax", scores), v)


def _repeated_heads(c, x, times):
    wide = _replaced(x.shape, 1, x.shape[1], times)
    copies = c.node("Expand", c.node("Unsqueeze", x.name, constant(c, [2])), constant(c, wide))
    return _reshaped(c, Tensor(copies, wide), _replaced(x.shape, 1, x.shape[1] * times))


def attention(c, x):
    q, k, v = made(c, x.shape, "Tanh", x), x, dense(c, x)
    if x.rank == 4 and c.chance():
        q = made(c, _replaced(x.shape, 1, 2 * x.shape[1]), "Concat", q, x, axis=1)
        k, v = _repeated_heads(c, k, 2), _repeated_heads(c, v, 2)
    return attended(c, q, k, v)


def _combined(c, x, earlier):
    """With an earlier tensor of the same sizes, in whatever order it has them."""
    other = c.pick(*(y for y in earlier if sorted(y.shape) == sorted(x.shape)))
    if other.shape != x.shape or c.chance(0.2):
        other = transposed(c, other, np.argsort(other.shape)[np.argsort(np.argsort(x.shape))].tolist())
    return made(c, x.shape, c.pick("Add", "Sub", "Max"), x, other)


_STEPS = (
    *(
        transpose,
        transpose,
        transpose,
        merge_axes,
        split_axis,
        refactor,
        crop,
        pad_to_multiple,
        add_positions,
    ),
    *(gather, concat, activate, affine, batch_norm, along_axis, reduce),
    *(conv, conv, conv, conv_transpose, pool, upsample, dense, attention),
)


def grow(c, x, count, steps=_STEPS, most=_MAX_SIZE):
    """Some steps start from an earlier tensor, and some tensors along the way are outputs too."""
    tensors = [x]
    while len(tensors) <= count:
        x = tensors[-1] if c.chance(0.85) else c.pick(*tensors)
        try:
            y = _combined(c, x, tensors) if c.chance(0.15) else c.pick(*steps)(c, x)
        except Excluded:
            continue
        exclude(math.prod(y.shape) > most, "the tensors grew too large")
        tensors.append(y)
    c.outputs = [y.name for y in tensors[:-1] if y.name not in c.inputs and c.chance(0.15)] + [
        tensors[-1].name
    ]


def random_graph(c):
    shape = [c.between(1, 2), *c.several(c.pick(1, 2, 3, 3, 3, 4), 1, 6)]
    grow(c, _input(c, shape), c.between(3, 8))


def _finish(c, x):
    grow(c, x, 2, (activate, affine, batch_norm, transpose, crop), math.inf)


def _wide_conv(c, channels, space, taps, stride=1):
    x, pads = activate(c, _input(c, [c.between(1, 2), channels, *space])), c.several(2 * len(space), 0, 1)
    window = {"kernel_shape": [taps] * len(space), "strides": [stride] * len(space), "pads": pads}
    counts = (space + np.reshape(pads, (2, -1)).sum(0) - taps) // stride + 1
    _finish(c, _convolved(c, x, window, counts, channels + c.between(0, 3)))


def conv_for_winograd(c):
    _wide_conv(c, c.between(64, 70), c.several(2, 16, 21), 3)


def spoiled_conv_for_winograd(c):
    shape = [c.between(1, 2), 64, *c.several(2, 16, 21)]
    x = Tensor(c.operand(c.spoiled(c.values(shape), probability=1), constant=False), tuple(shape))
    _convolved(c, x, {"kernel_shape": [3, 3], "pads": [1] * 4}, shape[2:], 64)


def conv_for_im2col(c):
    _wide_conv(c, 128, [c.between(270, 300)], c.between(2, 3))


def conv_for_direct(c):
    _wide_conv(c, c.between(2, 5), c.several(2, 38, 43), c.between(3, 5), c.between(1, 2))


def conv_for_patches(c):
    _wide_conv(c, c.between(2, 20), c.several(2, 8, 21), 4, 4)


def dense_with_few_rows(c):
    _finish(c, dense(c, _input(c, [*c.several(c.between(1, 2), 1, 5), 1024]), c.between(512, 516)))


def attention_in_blocks(c):
    batch, heads, keys = c.between(1, 2), c.between(1, 3), c.between(500, 1100)
    queries = 2**22 // (batch * 2 * heads * keys) + c.between(1, 50)
    k, v = (_repeated_heads(c, _input(c, [batch, heads, keys, 2]), 2) for _ in range(2))
    _finish(c, attended(c, _input(c, [batch, 2 * heads, queries, 2]), k, v))


WIDE = (
    conv_for_winograd,
    spoiled_conv_for_winograd,
    conv_for_im2col,
    conv_for_direct,
    conv_for_patches,
    dense_with_few_rows,
    attention_in_blocks,
)
