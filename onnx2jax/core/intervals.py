"""Interval arithmetic: bounds on the integer or boolean result of one op, from bounds on its operands.

An element that a Gather reads out of range is left out. It lies in padding, or follows a failed Check.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import TypeAlias

from onnx2jax.core import dtypes
from onnx2jax.core.dim import Dim, Size, bounds, interpret, product
from onnx2jax.core.dtypes import BOOL, DType
from onnx2jax.core.elementwise import Binary, Compare, Convert, IntegerPow, Select, Unary, WithGradient
from onnx2jax.core.escape import Barrier
from onnx2jax.core.graph import Constant, Parameter, Value, holds_dims
from onnx2jax.core.indexing import DynamicSlice, DynamicUpdate, Gather, Scatter
from onnx2jax.core.layout import Broadcast, Concat, Pad, Reshape, Reverse, Slice, Transpose
from onnx2jax.core.reduction import ArgReduce, Cumulative, Reduce, Sort, TopK, identity_of
from onnx2jax.core.runtime_checks import Check
from onnx2jax.core.sources import Iota

_MAX_SYMBOL = 2**31 - 1  # the longest axis that an input of symbolic shape is taken to have


@dataclass(frozen=True, slots=True)
class Interval:
    """The integers from `low` to `high`, both included. False is 0 and True is 1."""

    low: int
    high: int

    def __add__(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def __neg__(self) -> Interval:
        return Interval(-self.high, -self.low)

    def __sub__(self, other: Interval) -> Interval:
        return self + -other

    def __mul__(self, other: Interval) -> Interval:
        return spanning(a * b for a in (self.low, self.high) for b in (other.low, other.high))

    def __or__(self, other: Interval) -> Interval:
        return Interval(min(self.low, other.low), max(self.high, other.high))

    def __le__(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high

    def __contains__(self, number: int) -> bool:
        return self.low <= number <= self.high

    def clipped(self, limits: Interval) -> Interval:
        """The intersection, or the nearest end of `limits` if there is none."""
        return _minimum(_maximum(self, exactly(limits.low)), exactly(limits.high))

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)


# Gives the bounds of an operand.
Lookup: TypeAlias = Callable[[Value], Interval]


def exactly(number: int) -> Interval:
    return Interval(number, number)


def spanning(numbers: Iterable[int]) -> Interval:
    numbers = list(numbers)
    return Interval(min(numbers), max(numbers))


def hull(intervals: Iterable[Interval]) -> Interval:
    return spanning(end for each in intervals for end in (each.low, each.high))


ZERO, ONE, EITHER = exactly(0), exactly(1), Interval(0, 1)


def is_discrete(dtype: DType) -> bool:
    """True for the types that have intervals: integers and booleans."""
    return dtype == BOOL or dtypes.is_integer(dtype)


@cache
def whole_range(dtype: DType) -> Interval:
    return spanning(map(int, dtypes.finite_range(dtype)))


def size_range(size: Size) -> Interval:
    if not isinstance(size, Dim):
        return exactly(int(size))
    found = interpret(
        size, exactly, lambda _, low: Interval(0 if low >= 0 else -_MAX_SYMBOL, _MAX_SYMBOL), _ON_SIZES
    )
    return _limited(found, *bounds(size))


def _limited(interval: Interval, low: float, high: float) -> Interval:
    return interval.clipped(Interval(int(max(interval.low, low)), int(min(interval.high, high))))


def _minimum(a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), min(a.high, b.high))


def _maximum(a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), max(a.high, b.high))


def _divisors(b: Interval) -> list[int]:
    """The nonzero divisors at which a quotient is extreme."""
    return [n for n in (b.low, -1, 1, b.high) if n and n in b]


def _floor_quotient(a: Interval, b: Interval) -> Interval:
    return spanning([m // n for m in (a.low, a.high) for n in _divisors(b)] or [0])


def _quotient(a: Interval, b: Interval) -> Interval:
    """Bounds on an integer division, which truncates. A division by 0 sets all bits."""
    ends = [abs(m) // abs(n) * (1 if m * n > 0 else -1) for m in (a.low, a.high) for n in _divisors(b)]
    return spanning([*ends, -1] if 0 in b else ends)


def _remainder(a: Interval, b: Interval) -> Interval:
    """Bounds on a remainder. It has the dividend's sign, and is the dividend itself if the divisor is 0."""
    most = a.magnitude if 0 in b else b.magnitude - 1
    return (a | ZERO).clipped(Interval(-most, most))


def _bits(a: Interval, b: Interval) -> Interval:
    """Bounds on any bitwise combination of two numbers."""
    both = a | b
    span = 1 << max(both.high, ~both.low, 0).bit_length()
    return Interval(-span if both.low < 0 else 0, span - 1)


def _bitwise_and(a: Interval, b: Interval) -> Interval:
    masks = [x.high for x in (a, b) if x.low >= 0]
    return Interval(0, min(masks)) if masks else _bits(a, b)


def _shift_right(a: Interval, b: Interval) -> Interval:
    if b.low < 0:
        return a | ZERO | exactly(-1)
    return spanning(m >> min(n, 64) for m in (a.low, a.high) for n in (b.low, b.high))


def _less(a: Interval, b: Interval) -> Interval:
    return Interval(int(a.high < b.low), int(a.low < b.high))


def _equal(a: Interval, b: Interval) -> Interval:
    return Interval(int(a == b and a.low == a.high), int(0 in a - b))


def _absolute(a: Interval) -> Interval:
    return Interval(max(a.low, -a.high, 0), a.magnitude)


_ON_SIZES: Mapping[str, Callable[[Interval, Interval], Interval]] = {
    "//": _floor_quotient, "min": _minimum, "max": _maximum, "broadcast": Interval.__or__,
}  # fmt: skip
_ON_INTEGERS: Mapping[str, Callable[..., Interval]] = {
    "neg": Interval.__neg__, "abs": _absolute, "sign": lambda a: a.clipped(Interval(-1, 1)),
    "not": lambda a: -a - ONE, "stop_gradient": lambda a: a,
    "add": Interval.__add__, "sub": Interval.__sub__, "mul": Interval.__mul__, "div": _quotient,
    "rem": _remainder, "min": _minimum, "max": _maximum, "and": _bitwise_and, "or": _bits, "xor": _bits,
    "shift_right": _shift_right,
    "lt": _less, "le": lambda a, b: ONE - _less(b, a), "eq": _equal, "ne": lambda a, b: ONE - _equal(a, b),
}  # fmt: skip
_ON_BOOLEANS: Mapping[str, Callable[..., Interval]] = {
    **_ON_INTEGERS,
    "not": lambda a: ONE - a,
    "and": _minimum,
    "or": _maximum,
}


def result_range(y: Value, of: Lookup, is_open: Callable[[Value], bool]) -> Interval:
    """Bounds on a result of an op without bodies.

    `of` bounds the operands. Where `is_open` allows it, the op that made an operand is looked at too.
    """
    whole = whole_range(y.dtype)
    found = _unwrapped_range(y, of, is_open)
    return found if found is not None and found <= whole else whole


def _unwrapped_range(y: Value, of: Lookup, is_open: Callable[[Value], bool]) -> Interval | None:
    """Bounds on `y` that assume that nothing overflows, or None if none are known."""
    inputs = y.inputs
    match y.op:
        case Constant():
            return _constant_range(y)
        case Parameter(limits=limits):
            return _limited(whole_range(y.dtype), *limits)
        case Iota(size):
            return _positions(size)
        case ArgReduce(axis=axis):
            return _positions(inputs[0].shape[axis])
        case TopK() if y is y.node.outputs[1]:
            return _positions(inputs[0].shape[-1])
        case Sort():
            return of(inputs[y.node.outputs.index(y)])
        case Select():
            condition, a, b = inputs
            sides = [(x, truth) for x, truth in ((a, True), (b, False)) if truth in of(condition)]
            return hull(range_given(x, condition, truth, of, is_open) for x, truth in sides)
    if not inputs or not is_discrete(inputs[0].dtype):
        return None
    first = of(inputs[0])
    match y.op:
        case Convert() if y.dtype == BOOL:
            return ONE - _equal(first, ZERO)
        case Convert() | Reshape() | Transpose() | Broadcast() | Slice() | Reverse() | Barrier() | Check():
            return first
        case Gather() | DynamicSlice() | TopK() | WithGradient() | Cumulative("max"):
            return first
        case Concat() | Pad():
            return hull(map(of, inputs))
        case DynamicUpdate() | Scatter(mode="set" | "max" | "min"):
            return first | of(inputs[1])
        case Scatter(mode="add"):
            return first + of(inputs[1]) * (ZERO | size_range(inputs[2].size))
        case Cumulative("sum", axis):
            return first * (ONE | size_range(inputs[0].shape[axis]))
        case Reduce(name, axes):
            count = size_range(product(inputs[0].shape[axis] for axis in axes))
            if name == "sum":
                return first * count
            if name == "prod":
                return _product(first, count.high)
            return first if count.low > 0 else first | exactly(int(identity_of(name, y.dtype)))
        case Cumulative("prod", axis):
            return _product(first, size_range(inputs[0].shape[axis]).high)
        case IntegerPow(exponent):
            return _product(first, exponent)
        case Binary("shift_left") if (amount := of(inputs[1])) <= Interval(0, 63):
            return first * Interval(1 << amount.low, 1 << amount.high)
        case Unary(name) | Binary(name) | Compare(name) if name in _ON_INTEGERS:
            return (_ON_BOOLEANS if y.dtype == BOOL else _ON_INTEGERS)[name](*map(of, inputs))
    return None


def _constant_range(y: Value) -> Interval | None:
    if y.data is None or not y.data.size:
        return None if y.data is None else ZERO
    if holds_dims(y):
        return hull(map(size_range, y.data.flat))
    return Interval(int(y.data.min()), int(y.data.max()))


def _positions(size: Size) -> Interval:
    return Interval(0, max(size_range(size).high - 1, 0))


def _product(factor: Interval, count: int) -> Interval:
    """Bounds on a product of at most `count` factors.

    65 factors of 2 overflow any type, so no more are counted.
    """
    most = max(factor.magnitude, 1) ** min(max(count, 0), 65)
    return Interval(-most if factor.low < 0 else 0, most)


def range_given(
    x: Value, condition: Value, truth: bool, of: Lookup, is_open: Callable[[Value], bool], depth: int = 4
) -> Interval:
    """Bounds on the elements of `x` at which `condition`, which may compare `x`, has the value `truth`."""
    known = of(x)
    if not depth or not is_open(condition):
        return known
    match condition:
        case Value(Unary("not"), (inverse,)):
            return range_given(x, inverse, not truth, of, is_open, depth - 1)
        case Value(Binary("and" | "or" as name), parts) if truth == (name == "and"):
            first, second = (range_given(x, part, truth, of, is_open, depth - 1) for part in parts)
            return first.clipped(second)
        case Value(Compare("lt" | "le" as name), (a, b)) if x is a or x is b:
            less, more = (a, b) if truth else (b, a)
            gap = int(truth == (name == "lt"))
            if x is less:
                return _minimum(known, exactly(of(more).high - gap)).clipped(known)
            return _maximum(known, exactly(of(less).low + gap)).clipped(known)
    return known
