"""Cases of operators that move elements: slices, pads, gathers, scatters and changes of shape."""

import math

import numpy as np

from tests.differential.case import DTYPES, exclude, int64


def _data(c, operator, least_rank=1, empty=0.08):
    return c.values(c.shape(least_rank, empty=empty), c.dtype(operator))


def _indices(c, shape, size):
    return c.rng.integers(-size if c.opset >= 11 else 0, size, shape)


def _index_type(c):
    return c.pick("int32", "int64")


def slice_(c):
    x, dtype = _data(c, "Slice"), _index_type(c)
    axes = c.maybe(c.axes(x.ndim), 0.8)
    count, limits = len(axes or x.shape), np.iinfo(c.pick("int32", dtype))
    bounds = [
        [c.pick(*c.several(4, -5, 5), far) for _ in range(count)] for far in (0, limits.max, limits.min)
    ]
    starts, ends = c.pick(bounds[0], bounds[0], *bounds), c.pick(*bounds[1:])
    if c.opset < 10:
        c.node("Slice", x, starts=starts, ends=ends, axes=axes)
        return
    steps = c.maybe([c.pick(1, 1, 2, 3, -1, -1, -2, -3) for _ in range(count)], 0.7)
    backward_to_max = any(
        step < 0 and end == limits.max for step, end in zip(steps or (), ends, strict=False)
    )
    exclude(backward_to_max, "ONNX Runtime takes the largest integer for the start of the axis")
    c.node("Slice", x, *(c.sizes(values, dtype) for values in (starts, ends, axes, steps)))


def pad(c):
    mode = c.pick(None, "constant", "edge", "reflect", *["wrap"] * (c.opset >= 19))
    x = _data(c, "Pad", empty=0.1 if mode in (None, "constant") else 0)
    axes = c.maybe(c.axes(x.ndim)) if c.opset >= 18 else None
    sizes = [x.shape[axis] for axis in axes or range(x.ndim)]
    pads = [
        c.pick(0, c.between(-((n - 1) // 2) if n else 0, n - 1 if mode == "reflect" else 5))
        for n in sizes * 2
    ]
    if c.opset < 11:
        c.node("Pad", x, pads=pads, mode=mode, value=c.maybe(1.5))
    else:
        c.node("Pad", x, c.sizes(pads), c.maybe(c.values((), x.dtype)), c.sizes(axes), mode=mode)


def center_crop_pad(c):
    x = _data(c, "CenterCropPad", empty=0)
    axes = c.maybe(c.axes(x.ndim))
    c.node("CenterCropPad", x, c.sizes(c.several(len(axes or x.shape), 1, 6)), axes=axes)


def gather(c):
    x = _data(c, "Gather")
    axis = c.axis(x.ndim)
    exclude(x.shape[axis] == 0, "no index is in range")
    c.node("Gather", x, _indices(c, c.shape(0, 2), x.shape[axis]).astype(_index_type(c)), axis=axis)


def _element_shape(c, x, axis, most):
    shape = [c.pick(n, c.between(1, n)) for n in x.shape]
    shape[axis] = c.pick(0, *c.several(9, 1, most))
    return shape


def gather_elements(c):
    x = _data(c, "GatherElements", empty=0)
    axis = c.axis(x.ndim)
    indices = _indices(c, _element_shape(c, x, axis, 5), x.shape[axis])
    c.node("GatherElements", x, indices.astype(_index_type(c)), axis=axis)


def gather_nd(c):
    x = _data(c, "GatherND", empty=0)
    batch = c.between(0, x.ndim - 1) if c.opset >= 12 else 0
    shape = [*x.shape[:batch], *c.shape(0, 2)]
    indices = np.stack([_indices(c, shape, n) for n in x.shape[batch : c.between(batch + 1, x.ndim)]], -1)
    c.node("GatherND", x, indices, batch_dims=batch)


def _reduction(c):
    return c.pick(None, *("add", "mul") * (c.opset >= 16), *("max", "min") * (c.opset >= 18))


def scatter_elements(c):
    name = "ScatterElements" if c.opset >= 11 else "Scatter"
    x, reduction = _data(c, name, empty=0), _reduction(c)
    axis = c.axis(x.ndim)
    shape = _element_shape(c, x, axis, x.shape[axis])
    indices = _indices(c, shape, x.shape[axis])
    if reduction is None:  # the result of a repeated index is undefined
        indices = c.rng.random(shape).argsort(axis) - c.pick(0, x.shape[axis] * (c.opset >= 11))
    c.node(name, x, indices.astype(_index_type(c)), c.values(shape, x.dtype), axis=axis, reduction=reduction)


def scatter_nd(c):
    x, reduction = _data(c, "ScatterND", empty=0), _reduction(c)
    addressed, shape = x.shape[: c.between(1, x.ndim)], c.shape(0, 2)
    exclude(math.prod(shape) > min(math.prod(addressed), 6), "too many updates")
    flat = c.rng.choice(math.prod(addressed), math.prod(shape), replace=reduction is not None)
    indices = np.stack(np.unravel_index(flat, addressed), -1) - c.pick(0, int64(addressed))
    updates = c.values([*shape, *x.shape[len(addressed) :]], x.dtype)
    c.node("ScatterND", x, indices.reshape(*shape, len(addressed)), updates, reduction=reduction)


def one_hot(c):
    depth, shape = c.between(1, 4), c.shape(1, 3)
    values = c.values([2], c.pick("float32", "int64"))
    c.node(
        "OneHot", _indices(c, shape, depth + 2), c.sizes(depth), values, axis=c.maybe(c.axis(len(shape) + 1))
    )


def by_mask(c):
    name = c.pick("Compress", "NonZero")
    x = _data(c, name)
    axis = c.maybe(c.axis(x.ndim))
    if name == "NonZero":
        c.node(name, c.sizes(x, x.dtype))
    else:
        mask = c.values([c.between(0, x.size if axis is None else x.shape[axis])], bool)
        c.node(name, x, c.sizes(mask, bool), axis=axis)


def reverse_sequence(c):
    x, time = _data(c, "ReverseSequence", 2, empty=0), c.between(0, 1)
    lengths = int64(c.several(x.shape[1 - time], 1, x.shape[time]))
    c.node("ReverseSequence", x, lengths, time_axis=time, batch_axis=1 - time)


def reshape(c):
    x = _data(c, "Reshape", 0)
    cut = c.between(0, x.ndim)
    shape = [*x.shape[:cut], *c.pick([math.prod(x.shape[cut:])], x.shape[cut:][::-1]), *[1] * c.between(0, 1)]
    allowzero = c.flag() if c.opset >= 14 else None
    moved_zero = any(n == 0 != x.shape[i] for i, n in enumerate(shape[: x.ndim]))
    exclude(moved_zero and not allowzero, "a 0 would copy the size of another axis")
    if cut and not allowzero and c.chance():
        shape[c.between(0, cut - 1)] = 0
    if shape and x.size and c.chance():
        shape[c.between(0, len(shape) - 1)] = -1
    c.node("Reshape", x, c.sizes(shape), allowzero=allowzero)


def squeeze(c):
    name = c.pick("Squeeze", "Unsqueeze")
    shape = c.shape(1)
    axes = c.axes(len(shape))
    unit = [axis % len(shape) for axis in axes]
    shape = [1 if i in unit else n for i, n in enumerate(shape) if name == "Squeeze" or i not in unit]
    axes = c.maybe(axes, 0.7 if name == "Squeeze" else 1)
    c.node(name, c.values(shape, c.dtype(name)), c.sizes(axes) if c.opset >= 13 else None, axes=axes)


def rearrange(c):
    name = c.pick("Transpose", "Flatten", "Shape", "Size", "Tile", "Expand", "Trilu")
    x = _data(c, name, 2 if name == "Trilu" else 1)
    operand = None
    if name == "Tile":
        operand = c.sizes([c.pick(0, *[1, 2] * 5) for _ in x.shape])
    elif name == "Expand":
        operand = c.sizes([*c.shape(0, 1), *(c.pick(1, n) for n in x.shape)])
        x = c.values(c.stretchable(x.shape), x.dtype)
    elif name == "Trilu":
        operand = c.maybe(int64(c.between(-4, 4)))
    start, end = (c.maybe(c.between(-5, 5)) for _ in range(2))
    perm = c.maybe(c.rng.permutation(x.ndim).tolist(), 0.8)
    axis = c.pick(x.ndim, c.axis(max(x.ndim, 1)))
    c.node(name, x, operand, perm=perm, axis=axis, start=start, end=end, upper=c.flag())


def concat_or_split(c):
    x = _data(c, "Concat")
    axis, parts = c.axis(x.ndim), c.several(c.between(1, 3), 0, 3)
    pieces = [c.values([*x.shape[:axis], n, *x.shape[axis:][1:]], x.dtype) for n in parts]
    whole = np.concatenate(pieces, axis)
    if c.chance(0.4):
        c.node("Concat", *pieces, axis=axis)
    elif c.chance():
        c.node(
            "Split",
            whole,
            c.sizes(parts) if c.opset >= 13 else None,
            outputs=len(parts),
            axis=axis,
            split=parts,
        )
    else:
        exclude(c.opset < 18 and sum(parts) % len(parts), "an uneven split needs opset 18")
        exclude(-(-sum(parts) // len(parts)) * (len(parts) - 1) > sum(parts), "too little for the last part")
        c.node("Split", whole, outputs=len(parts), axis=axis, num_outputs=len(parts))


def blocks(c):
    name, block = c.pick("DepthToSpace", "SpaceToDepth"), c.between(1, 3)
    factors = [1, block**2, 1, 1] if name == "DepthToSpace" else [1, 1, block, block]
    x = c.values(np.multiply(c.several(4, 1, 2), factors), c.dtype(name))
    c.node(name, x, blocksize=block, mode=c.pick(None, "DCR", "CRD"))


def range_(c):
    dtype = c.dtype("Range", DTYPES[1:])
    start, limit = c.values([2], dtype)
    delta = c.pick(1, 2, 3, -1, -2) * (0.25 if dtype.kind == "f" else 1)
    c.node("Range", *(c.sizes(x, dtype) for x in (start, limit, delta)))


FAMILIES = {
    "slices and pads": (*[slice_, pad] * 5, center_crop_pad),
    "gathers and scatters": (
        *[gather, gather_elements, gather_nd, scatter_elements, scatter_nd] * 3,
        *(one_hot, by_mask, reverse_sequence),
    ),
    "shapes": (reshape, squeeze, rearrange, rearrange, rearrange, concat_or_split, blocks, range_),
}
