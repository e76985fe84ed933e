"""Padding rules for products, convolutions and transforms."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Node, Size, Undecided, Value
from onnx2jax.padding.padder import Padder, Part, Results, fitted_axis, rule

# One axis of a sliding window: its size ("taps"), stride, dilation and pads, and its number of positions.
_Axis: TypeAlias = tuple[Size, int, int, tuple[Size, Size], Size]


def _paired(a: Part, i: int, b: Part, j: int) -> tuple[Part, Part]:
    """Crops axis `i` of `a` and axis `j` of `b`, which have the same real size, to the same stored size."""
    stored = core.min_size(a.data.shape[i], b.data.shape[j])
    return Part(fitted_axis(a.data, i, stored), a.shape), Part(fitted_axis(b.data, j, stored), b.shape)


@rule.register
def _dot(op: core.Dot, p: Padder, node: Node, a: Part, b: Part) -> Results:
    """Pads a Dot by zeroing the padding of the summed axes in both operands, since 0 times NaN is NaN.

    One operand is spared if it is a softmax along the summed axis, which is finite already.
    """
    for i, j in (*zip(*op.batch, strict=True), *zip(*op.contract, strict=True)):
        a, b = _paired(a, i, b, j)
    finite = [
        [x.data.op] == [core.Softmax(axis) for axis in axes]
        for x, axes in zip((a, b), op.contract, strict=True)
    ]
    left = a.data if finite[0] else p.filled(a, op.contract[0])
    y = core.apply(op, left, b.data if finite[1] and not finite[0] else p.filled(b, op.contract[1]))
    return _with_spare_rows(p, node, y)


def _with_spare_rows(p: Padder, node: Node, y: Value) -> Value:
    """Notes which rows of a product by a weight are padding."""
    is_real = p.mask(Part(y, node.outputs[0].shape), range(y.rank - 1))
    if is_real is None or p.for_gradients or y.inputs[1:] == () or y.inputs[1].node.varies:
        return y
    return core.apply(core.SpareRows(), y, core.broadcast_to(is_real, y.shape))


def static_pads(
    p: Padder, x: Part, first: int, axes: Sequence[_Axis], fill: float
) -> tuple[Value, tuple[tuple[int, int], ...]]:
    """Prepares a convolution or a pool: returns an operand and fixed pads that give results at their bounds.

    `axes` describes the window on each axis from `first` on. The padding is filled even where no window of
    the real result reaches it, since Winograd's method mixes neighbouring windows.
    """
    sliding = [first + i for i, (taps, _, _, pads, _) in enumerate(axes) if taps != 1 or pads[1] != 0]
    y, result = p.filled(x, sliding, fill), []
    for axis, (taps, stride, dilation, (before, after), count) in enumerate(axes, start=first):
        if core.is_static((x.shape[axis], taps, before, after)):
            result.append((int(before), int(after)))
            continue
        width, positions = p.bounds.stored((taps, count))
        span, (low, high) = (
            (max(positions, 1) - 1) * stride + (width - 1) * dilation + 1,
            p.bounds.range(before),
        )
        if low != high or low < 0:
            y, low = p.shifted(y, axis, -before, span, fill), 0
        missing = span - low - int(y.shape[axis])
        if missing <= -stride:  # there would be more positions than the bound
            y = fitted_axis(y, axis, max(span - low, 0))
        result.append((low, max(missing, 0)))
    return y, tuple(result)


def _with_channels(
    op: core.Conv | core.ConvTranspose, p: Padder, x: Part, kernel: Part
) -> tuple[Part, Value]:
    """Matches a convolution's input to its kernel in stored channels, and zeroes padding that is summed.

    That is the padding of the input channels and of the kernel's window.
    """
    rank = len(x.shape)
    if op.groups == 1:
        x, kernel = _paired(x, rank - 1, kernel, rank - 2)
        return Part(p.filled(x, [rank - 1]), x.shape), p.filled(kernel, range(rank - 1))
    if any(map(p.bounds.varies, kernel.shape[-2:])):
        raise Undecided("a grouped convolution's channels cannot change in number")
    channels = kernel.data.shape[-2] * (op.groups if isinstance(op, core.Conv) else 1)
    return Part(fitted_axis(x.data, rank - 1, channels), x.shape), p.filled(kernel, range(rank - 2))


@rule.register
def _conv(op: core.Conv, p: Padder, node: Node, x: Part, kernel: Part) -> Results:
    x, weights = _with_channels(op, p, x, kernel)
    counts = node.outputs[0].shape[1:-1]
    y, pads = static_pads(
        p, x, 1, list(zip(kernel.shape[:-2], op.strides, op.dilations, op.pads, counts, strict=True)), 0
    )
    return _with_spare_rows(p, node, core.apply(replace(op, pads=pads), y, weights))


@rule.register
def _conv_transpose(op: core.ConvTranspose, p: Padder, node: Node, x: Part, kernel: Part) -> Results:
    """Pads a ConvTranspose. Where the amount to crop is symbolic, a separate step crops the result."""
    x, weights = _with_channels(op, p, x, kernel)
    stored = p.bounds.stored(node.outputs[0].shape)
    if 0 in x.data.shape or 0 in stored:
        return core.full(stored, 0, node.outputs[0].dtype)
    pads = tuple(pair if core.is_static(pair) else (0, 0) for pair in op.pads)
    y = core.apply(replace(op, pads=pads), p.filled(x, range(1, len(stored) - 1)), weights)
    for axis, pair in enumerate(op.pads, start=1):
        y = y if core.is_static(pair) else p.shifted(y, axis, pair[0], stored[axis])
    return y


@rule.register
def _whole_axes(op: core.Fft | core.Det, p: Padder, node: Node, x: Part) -> Results:
    """Pads a Fourier transform or a determinant, of which only the batch axes may change in size."""
    what, own = ("a Fourier transform", 1) if isinstance(op, core.Fft) else ("a determinant", 2)
    if any(map(p.bounds.varies, x.shape[-own:])):
        raise Undecided(f"{what} of a size that changes cannot be padded")
    return core.apply(op, x.data)
