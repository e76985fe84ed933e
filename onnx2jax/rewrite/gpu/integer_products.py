"""Integer products and convolutions on a GPU, whose matrix units multiply int8 and sum exactly in int32."""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Conv, Dot, Node, Value, dtypes
from onnx2jax.core.dtypes import INT32
from onnx2jax.rewrite.common.offset_bytes import OffsetBytes, offset_bytes
from onnx2jax.rewrite.rules import Site


def int8_products(node: Node, site: Site) -> Value | None:
    """Multiplies 8-bit tensors as such, and corrects for their zero points afterwards."""
    match node:
        case Node(Dot((left, right), dtype=None) as op, (a, b)) if left:
            first, second = offset_bytes(a, left), offset_bytes(b, right)
            return _corrected(op, first, second) if first and second else None
    return None


def _corrected(op: Dot, a: OffsetBytes, b: OffsetBytes) -> Value:
    """Multiplies the int8 codes, and adds the terms that their offsets contribute.

    For K terms of (p + c)(q + d), the sum is Σpq + d·Σp + c·(Σq + Kd).
    """
    y = core.apply(replace(op, dtype=INT32), a.codes, b.codes)

    def placed(x: Value, side: int) -> Value:
        """Moves the axes of an operand, whose summed ones have size 1, to their places in the result."""
        batch, summed = op.batch[side], op.contract[side]
        free = core.without(range(x.rank), batch + summed)
        others = (1,) * (y.rank - len(batch) - len(free))
        shared, own = ([x.shape[axis] for axis in axes] for axes in (batch, free))
        shape = (*shared, *others, *own) if side else (*shared, *own, *others)
        return core.reshape(core.transpose(x, (*batch, *free, *summed)), shape)

    def total(codes: Value, side: int) -> Value:
        return placed(core.reduce_sum(core.convert(codes, INT32), op.contract[side], keepdims=True), side)

    c, d = placed(a.offset, 0), placed(b.offset, 1)
    terms = core.constant(core.product(a.codes.shape[axis] for axis in op.contract[0]), INT32)
    y = y if b.is_symmetric else y + d * total(a.codes, 0)
    return y if a.is_symmetric else y + c * (total(b.codes, 1) + terms * d)


def integer_convolutions(node: Node, site: Site) -> Value | None:
    """Computes an integer convolution as a product: it copies each window into a row, to meet the kernel.

    A GPU has no convolution that gives int32, so this runs also without optimization. One in floats would not
    be exact there, since cuDNN may pick Winograd's method or a Fourier transform.
    """
    match node:
        case Node(Conv() as op, (x, kernel)) if dtypes.is_integer(x.dtype):
            shape = node.outputs[0].shape
            if 0 in (*shape, *x.shape, *kernel.shape):
                return core.full(shape, 0, x.dtype)
            return core.reshape(core.moveaxis(_by_groups(op, x, kernel, shape[1:-1]), 0, -2), shape)
    return None


def _by_groups(op: Conv, x: Value, kernel: Value, counts: core.Shape) -> Value:
    """The convolution as a product for each group, of shape [groups, batch, *counts, a group's outputs]."""
    window, last = kernel.shape[:-2], x.rank - 1
    length, outputs = core.product(kernel.shape[:-1]), kernel.shape[-1] // op.groups
    product = Dot(((x.rank,), (0,)), ((last,), (1,)))

    def matrices(kernel: Value) -> Value:
        return core.reshape(kernel, (length, op.groups, outputs))

    if op.groups > 1 and kernel.shape[-2] == 1:  # depthwise: too narrow for a matrix unit, so use one loop
        terms = _rows(op, x, 0, window, counts)[..., None] * core.moveaxis(matrices(kernel), 0, 1)
        return core.moveaxis(core.reduce_sum(terms, -2), -2, 0)
    a, b = offset_bytes(x, tuple(range(x.rank))), offset_bytes(kernel, tuple(range(last)))
    if not (a and b and (zero := a.zero) is not None):
        return core.apply(product, _rows(op, x, 0, window, counts), matrices(kernel))
    per_output = core.broadcast_to(core.flatten(b.offset), kernel.shape[-1:])
    return _corrected(
        product,
        OffsetBytes(_rows(op, a.codes, zero, window, counts), a.offset[None]),
        OffsetBytes(matrices(b.codes), core.reshape(per_output, (1, op.groups, outputs))),
    )


def _rows(op: Conv, x: Value, fill: Value | int, window: core.Shape, counts: core.Shape) -> Value:
    """Copies each window into a row, one axis at a time.

    The result is [batch, *counts, groups, a window's pixels × a group's channels].
    """
    x = core.pad(x, [(0, 0), *op.pads, (0, 0)], fill)
    x = core.reshape(x, (*x.shape[:-1], op.groups, x.shape[-1] // op.groups))
    for i in reversed(range(len(window))):
        starts = (tap * op.dilations[i] for tap in range(window[i]))
        x = core.concat([core.narrow(x, i + 1, at, counts[i], op.strides[i]) for at in starts], x.rank - 1)
    return x
