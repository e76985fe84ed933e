"""Resampling one axis of a tensor to a new length: the arithmetic of Resize.

Indices and weights are core values, so the same code serves symbolic sizes and a run-time region.
When all is known they are precomputed, because one bit of a coordinate can select another element.
"""

import math
from dataclasses import dataclass, replace

from onnx2jax import core
from onnx2jax.core import Operand, Size, Value
from onnx2jax.ops.control.subgraph import all_hold
from onnx2jax.ops.vision.interpolation import REACH, Tap, clamped_index, filter_weight, is_within, neighbours

CROP = "tf_crop_and_resize"
TRANSFORMS = (
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn", "asymmetric",
    "align_corners", CROP,
)  # fmt: skip
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")

# A coordinate this close to halfway between two elements is a tie that rounding has disturbed.
_TIE = 1e-6


@dataclass(frozen=True)
class Stretch:
    """How `axis` goes from `size` to `length` elements. Coordinates have the type of the scalar `scale`."""

    axis: int
    size: Size
    length: Size
    scale: Value
    transform: str
    region: tuple[Value, Value]  # the part that CROP shows, from 0 to 1
    copied: Value | None = None  # whether to copy the axis after all, where symbolic sizes decide that

    @property
    def is_identity(self) -> bool:
        whole = self.transform != CROP or tuple(map(known, self.region)) == (0, 1)
        return whole and self.length == self.size and known(self.scale) == 1

    def is_copy(self) -> Value | None:
        """A boolean scalar that is true if the axis stays as it is, where only run time can tell that."""
        if self.transform == CROP:
            (start, end), same_size = self.region, core.equal(core.constant(self.length), self.size)
            facts = core.equal(start, 0), core.equal(end, 1), same_size
            return None if any(known(x) == 0 for x in facts) else all_hold(facts)
        if known(self.scale) is not None:
            return self.copied
        return self.unless_copied(core.equal(self.scale, 1), True)

    def coordinates(self) -> Value:
        """Where each output element lies in the input."""
        return self.unless_copied(self._transformed(), core.iota(self.length, self.scale.dtype))

    def unless_copied(self, usual: Value, if_copied: Operand) -> Value:
        return usual if self.copied is None else core.where(self.copied, if_copied, usual)

    def _transformed(self) -> Value:
        """The coordinates that `transform` gives. The order of operations fixes their rounding."""
        dtype = self.scale.dtype
        i, last = core.iota(self.length, dtype), core.constant(self.size - 1, dtype)
        several = core.constant(self.length) > 1
        gaps = core.constant(core.max_size(self.length - 1, 1), dtype)
        match self.transform:
            case "asymmetric":
                return i / self.scale
            case "align_corners":
                return i * last / gaps
            case "tf_crop_and_resize":
                start, end = self.region
                spread = start * last + i * (end - start) * last / gaps
                return core.where(several, spread, 0.5 * (start + end) * last)
        centres = (i + 0.5) / self.scale
        match self.transform:
            case "tf_half_pixel_for_nn":  # an axis with a scale of 1 stays as it is, as under all others
                return core.where(core.equal(self.scale, 1), i, centres)
            case "pytorch_half_pixel":
                return core.where(several, centres - 0.5, 0)
            case "half_pixel_symmetric":
                shown = core.constant(self.length, dtype) / (self.scale * self.size)
                return (last + 1) / 2 * (1 - shown) + centres - 0.5
        return centres - 0.5


def known(scalar: Value) -> float | None:
    return None if scalar.data is None or core.holds_dims(scalar) else float(scalar.data)


def _rounded(coordinate: Value, rounding: str) -> Value:
    if rounding == "ceil":
        return core.ceil(coordinate)
    left = core.floor(coordinate)
    if rounding == "floor":
        return left
    past_half = coordinate - left - 0.5
    return core.where(
        past_half >= -_TIE if rounding == "round_prefer_ceil" else past_half > _TIE, left + 1, left
    )


def _take(x: Value, stretch: Stretch, position: Value) -> Value:
    index = core.precompute(clamped_index(position, stretch.size))
    return core.gather(x, [index], stretch.axis, in_range=True)


def _repeat_count(stretch: Stretch, rounding: str) -> int | None:
    """How many times nearest sampling repeats each element, or None if it does not just repeat them.

    It tests a single element, which is enough for the transforms that treat all elements alike.
    """
    scale = known(stretch.scale)
    if scale is None or stretch.length != int(scale) * stretch.size or not scale.is_integer():
        return None
    if stretch.transform in ("align_corners", CROP):
        return None
    picked = _rounded(replace(stretch, size=1, length=int(scale), copied=None).coordinates(), rounding).data
    return None if picked is None or picked.any() else int(scale)


def pick_nearest(x: Value, stretch: Stretch, rounding: str) -> Value:
    """Resamples an axis by taking the element nearest to each coordinate.

    `rounding` is one of ROUNDINGS, or "by_scale", which rounds up on an axis that shrinks, and otherwise
    down.
    """
    if rounding == "by_scale":
        at = stretch.coordinates()
        return _take(x, stretch, core.where(stretch.scale < 1, core.ceil(at), core.floor(at)))
    count = _repeat_count(stretch, rounding)
    if count is None:
        return _take(x, stretch, _rounded(stretch.coordinates(), rounding))
    single = core.unsqueeze(x, stretch.axis + 1)
    copies = core.broadcast_to(single, core.replaced(single.shape, stretch.axis + 1, count))
    return core.reshape(copies, core.replaced(x.shape, stretch.axis, stretch.length))


def interpolate(x: Value, stretch: Stretch, mode: str, a: float, exclude_outside: bool) -> Value:
    """Resamples an axis by a gather for each of 2 or 4 neighbours, which XLA fuses with the weighted sum."""
    taps = neighbours(stretch.coordinates(), mode, a)
    weights = [tap.weight for tap in taps]
    if exclude_outside:
        weights = [_weight_inside(tap, stretch.size) for tap in taps]
        total = sum(weights[1:], weights[0])
        weights = [_share(weight, total) for weight in weights]
    shape = core.replaced(x.shape, stretch.axis, stretch.length)
    values = [_take(x, stretch, tap.position) for tap in taps]
    terms = [
        value * core.broadcast_to(core.precompute(weight), shape, [stretch.axis])
        for value, weight in zip(values, weights, strict=True)
    ]
    y, is_copy = sum(terms[1:], terms[0]), stretch.is_copy()
    # In a copy the other neighbours have a weight of 0, which would still let a NaN through.
    return y if is_copy is None else core.where(is_copy, values[REACH[mode] - 1], y)


def interpolate_antialiased(x: Value, stretch: Stretch, mode: str, a: float, exclude_outside: bool) -> Value:
    """Resamples an axis with a filter that widens by 1 / scale if the axis shrinks.

    The filter's many taps get an axis of their own.
    """
    scale = known(stretch.scale)
    if scale is None:  # the length is size * scale, rounded, which bounds the scale from below
        shrinkage = core.ceil_div(2 * stretch.size, core.max_size(2 * stretch.length - 1, 1))
        reach = REACH[mode] * core.max_size(shrinkage, 1)
    elif scale < 1 and stretch.length != 0:
        reach = math.ceil(REACH[mode] / scale)
    else:
        return interpolate(x, stretch, mode, a, exclude_outside)
    coordinate = stretch.coordinates()[:, None]
    position = core.floor(coordinate) + (core.iota(2 * reach, x.dtype) + (1 - reach))
    narrowing = stretch.unless_copied(core.minimum(stretch.scale, 1), 1)
    weight = filter_weight((position - coordinate) * narrowing, mode, a)
    if exclude_outside:
        weight = _weight_inside(Tap(position, weight), stretch.size)
    weight = core.precompute(_share(weight, core.reduce_sum(weight, 1, keepdims=True)))
    # A tap beyond the filter's ends, or beside a copied element, must not be read at all: 0 times NaN is NaN.
    centre, radius = coordinate + 0.5, REACH[mode] * (1 / narrowing)
    first, end = core.floor(centre - radius + 0.5), core.floor(centre + radius + 0.5)
    is_read = (position >= first) & (position < end)
    if (is_copy := stretch.is_copy()) is not None:
        is_read = core.where(is_copy, core.equal(position, coordinate), is_read)
    values, axes = _take(x, stretch, position), [stretch.axis, stretch.axis + 1]
    values = core.where(core.broadcast_to(core.precompute(is_read), values.shape, axes), values, 0)
    return core.reduce_sum(values * core.broadcast_to(weight, values.shape, axes), stretch.axis + 1)


def _weight_inside(tap: Tap, size: Size) -> Value:
    return core.where(is_within(tap.position, size), tap.weight, 0)


def _share(weight: Value, total: Value) -> Value:
    return weight / core.where(core.equal(total, 0), 1, total)


def fill_outside(y: Value, stretch: Stretch, value: float) -> Value:
    """Puts `value` wherever the region that CROP shows lies off the input."""
    inside = core.precompute(is_within(stretch.coordinates(), stretch.size))
    return core.where(core.broadcast_to(inside, y.shape, [stretch.axis]), y, value)
