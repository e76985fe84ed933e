"""Padding and cropping."""

from collections.abc import Sequence
from itertools import cycle

from onnx2jax import core
from onnx2jax.core import ShapeError, Size, Undecided, Value
from onnx2jax.ops.operands import zero
from onnx2jax.ops.registry import Fixed, Ints, Sizes, Static, operator


def wrapped(position: Value, period: Size) -> Value:
    """Positions of either sign, brought into [0, period)."""
    remainder = core.binary("rem", position, period)
    return core.where(remainder < 0, remainder + period, remainder)


def reflected(position: Value, size: Size, repeat_ends: bool = False) -> Value:
    """Positions mirrored at the ends of an axis, as often as it takes to land on it."""
    period = 2 * size if repeat_ends else 2 * size - 2
    position = wrapped(position, core.max_size(period, 1))
    return core.minimum(position, period - int(repeat_ends) - position)


def _extend(x: Value, axis: int, before: Size, after: Size, mode: str) -> Value:
    """Pads one axis in edge, wrap or reflect mode: by slices if one copy is enough, else by a gather."""
    size = x.shape[axis]
    if before == after == 0:
        return x
    if size == 0:
        raise ShapeError(f"axis {axis} of {x} is empty, so it cannot be padded in {mode} mode")
    if mode == "edge":
        head, tail = (
            core.broadcast_to(core.narrow(x, axis, end, 1), core.replaced(x.shape, axis, amount))
            for end, amount in ((0, before), (size - 1, after))
        )
    elif mode == "wrap" and core.at_most(core.max_size(before, after), size):
        head, tail = core.narrow(x, axis, size - before, before), core.narrow(x, axis, 0, after)
    elif mode == "reflect" and core.at_most(core.max_size(before, after), size - 1):
        head = core.reverse(core.narrow(x, axis, 1, before), axis)
        tail = core.reverse(core.narrow(x, axis, size - 1 - after, after), axis)
    else:
        position = core.iota(before + size + after) - before
        index = wrapped(position, size) if mode == "wrap" else reflected(position, size)
        return core.gather(x, [index], axis, in_range=True)
    return core.concat([part for part in (head, x, tail) if part.shape[axis] != 0], axis)


def _pad(
    x: Value, amounts: Sequence[Size], axes: Sequence[int], mode: str, value: Value | float | None = None
) -> Value:
    """Pads `axes` by `amounts`: what goes before each, then what goes after. Negative amounts crop first."""
    core.check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    if len(amounts) != 2 * len(axes):
        raise ShapeError(f"the pads are {list(amounts)}, but must be two for each of {len(axes)} axes")
    pairs = {axis: (amounts[i], amounts[len(axes) + i]) for i, axis in enumerate(axes)}
    if mode == "constant":
        filling = zero(x.dtype) if value is None else value
        return core.pad(x, [pairs.get(i, (0, 0)) for i in range(x.rank)], filling)
    for axis, amount in pairs.items():
        before, after = (core.max_size(n, 0) for n in amount)
        x = core.narrow(x, axis, before - amount[0], x.shape[axis] + sum(amount) - before - after)
        x = _extend(x, axis, before, after, mode)
    return x


def _computed_amounts(pads: Value, sizes: Sequence[Size]) -> list[Size]:
    """The amounts of padding as bounded sizes.

    A symbol cannot be negative, so a computed amount is two symbols: what it adds less what it crops.
    """
    amounts: list[Size] = []
    for amount, size in zip(core.scalars(pads), cycle(sizes), strict=False):
        if amount.data is not None:
            amounts.append(core.element(amount))
            continue
        added, cropped = (core.read_size(core.maximum(n, 0)) for n in (amount, -amount))
        core.require(size - cropped)
        amounts.append(added - cropped)
    return amounts


@operator("Pad", since=11)
def pad(
    x: Value,
    pads: Static,
    constant_value: Fixed | None = None,
    axes: Ints | None = None,
    *,
    mode: str = "constant",
) -> Value:
    axes = core.normalize_axes(axes, x.rank)
    try:
        amounts = (
            core.read_dims(pads)
            if core.guide.get() is None
            else _computed_amounts(pads, [x.shape[axis] for axis in axes])
        )
    except Undecided:  # the rank and the other axes are still known
        amounts = (*[0] * len(axes), *(core.unknown_size() - x.shape[axis] for axis in axes))
        mode = "constant"
    if constant_value is not None and constant_value.size == 0:
        constant_value = None
    return _pad(x, amounts, axes, mode, constant_value)


@operator("Pad", since=2)
def pad_2(x: Value, *, pads: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    return _pad(x, pads, range(x.rank), mode, value)


@operator("Pad", since=1)
def pad_1(x: Value, *, paddings: Sequence[int], mode: str = "constant", value: float = 0.0) -> Value:
    return pad_2(x, pads=paddings, mode=mode, value=value)


@operator("CenterCropPad", since=18)
def center_crop_pad(x: Value, shape: Sizes, *, axes: Sequence[int] | None = None) -> Value:
    """Where a size changes by an odd number, the extra element is added to the end, or cropped from it."""
    axes = core.normalize_axes(axes, x.rank)
    if len(shape) != len(axes):
        raise ShapeError(f"the shape is {list(shape)}, but must have a size for each of {len(axes)} axes")
    growth = [size - x.shape[axis] for size, axis in zip(shape, axes, strict=True)]
    before = [core.max_size(n, 0) // 2 - core.max_size(-n, 0) // 2 for n in growth]
    return _pad(x, [*before, *(n - first for n, first in zip(growth, before, strict=True))], axes, "constant")
