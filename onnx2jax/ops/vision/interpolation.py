"""Reading a tensor between its elements, for Resize, GridSample, RoiAlign and DeformConv.

A coordinate is a float along one axis, with the elements at the whole numbers.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import add, and_, mul
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Size, Value, dtypes

# How many elements on each side of a coordinate have a weight.
REACH = {"linear": 1, "cubic": 2}


class Tap(NamedTuple):
    """An element near a coordinate. `position` is a whole float, and may lie off the axis."""

    position: Value
    weight: Value


def _cubic_near(distance: Value, a: float) -> Value:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Value, a: float) -> Value:
    return a * (distance - 1) * (distance - 2) * (distance - 2)


def filter_weight(offset: Value, mode: str, a: float) -> Value:
    """The weight of an element that is `offset` away from a coordinate. `a` shapes the cubic filter."""
    distance = core.minimum(abs(offset), REACH[mode])
    if mode == "linear":
        return 1 - distance
    return core.where(distance <= 1, _cubic_near(distance, a), _cubic_far(distance, a))


def neighbours(coordinate: Value, mode: str, a: float = -0.75) -> list[Tap]:
    """The 2 or 4 elements around each coordinate. At a whole one, the derivative is that to its right."""
    left = core.floor(coordinate)
    t = coordinate - left
    if mode == "linear":
        return [Tap(left, 1 - t), Tap(left + 1, t)]
    weights = _cubic_far(1 + t, a), _cubic_near(t, a), _cubic_near(1 - t, a), _cubic_far(2 - t, a)
    return [Tap(left + step, weight) for step, weight in enumerate(weights, start=-1)]


def is_within(position: Value, size: Size) -> Value:
    return (position >= 0) & (position <= size - 1)


def clamped_index(position: Value, size: Size) -> Value:
    """The index of the element closest to a whole position. It is in range even for NaN."""
    return core.convert(core.where(position > 0, core.minimum(position, size - 1), 0), dtypes.INT32)


def sample(x: Value, taps: Sequence[Sequence[Tap]], batch: int, zeros_outside: bool) -> Value:
    """Reads `x`, of shape [*batch, *space, channels], at points given by taps for each spatial axis.

    The result is [*batch, *points, channels]. Beyond the edges `x` is zero with `zeros_outside`, and else
    repeats its outermost elements. A lone tap is not weighted, so nearest sampling serves every element type.
    """
    sizes = x.shape[batch:-1]
    terms = []
    for corner in product(*taps):
        indices = [clamped_index(tap.position, size) for tap, size in zip(corner, sizes, strict=True)]
        values = core.gather(x, indices, batch, batch=batch, in_range=True)
        if zeros_outside:
            inside = reduce(and_, map(is_within, (tap.position for tap in corner), sizes))
            values = core.where(inside[..., None], values, 0)
        weight = reduce(mul, (tap.weight for tap in corner))
        terms.append(values * core.convert(weight, x.dtype)[..., None] if len(taps[0]) > 1 else values)
    return reduce(add, terms)
