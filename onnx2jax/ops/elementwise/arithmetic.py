"""Elementwise mathematics."""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from onnx2jax import core
from onnx2jax.core import Value, dtypes
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.registry import operator

_MAX_UNROLLED_EXPONENT = 64


def unary_operator(name: str, function: Callable[[Value], Value], since: int = 1) -> None:
    @operator(name, since=since)
    def expand(x: Value) -> Value:
        return function(x)


def binary_operator(name: str, function: Callable[[Value, Value], Value], since: int = 1) -> None:
    @operator(name, since=max(since, 7))
    def expand(a: Value, b: Value) -> Value:
        return function(a, b)

    def expand_1(a: Value, b: Value, *, axis: int | None = None, broadcast: int = 0) -> Value:
        """Before opset 7, only `b` broadcasts, on request, and its axes begin at `axis`."""
        if not broadcast:
            core.check_shape("without broadcast=1, the second input", b, a.shape)
        elif axis is not None and b.size != 1:
            b = core.reshape(b, b.shape + (1,) * (a.rank - b.rank - core.normalize_axis(axis, a.rank)))
        return function(a, core.broadcast_to(core.reshape(b, ()) if b.size == 1 else b, a.shape))

    if since < 7:
        operator(name, since=since)(expand_1)


def variadic_operator(name: str, function: Callable[[Value, Value], Value]) -> None:
    @operator(name)
    def expand(first: Value, *rest: Value) -> Value:
        return reduce(function, rest, first)


def _divisor(x: Value) -> Value:
    """`x`, with a check that no element is 0 if it is an integer."""
    if not dtypes.is_integer(x.dtype):
        return x
    if x.data is not None and core.holds_dims(x):
        for size in x.data.flat:
            core.require(core.max_size(size, -size) - 1)
    return core.check(x, core.not_equal(x, 0), "an integer is divided by {}")


_UNARY: dict[int, tuple[core.UnaryName, ...]] = {
    1: ("abs", "ceil", "exp", "floor", "log", "neg", "sqrt", "tanh"),
    7: ("acos", "asin", "atan", "cos", "sin", "tan"),
    9: ("acosh", "asinh", "atanh", "cosh", "sign", "sinh"),
    11: ("round",),
    29: ("expm1", "log1p"),
}
for _since, _names in _UNARY.items():
    for _name in _names:
        unary_operator(_name.capitalize(), partial(core.unary, _name), _since)

unary_operator("Reciprocal", lambda x: 1 / x)
binary_operator("Add", partial(core.binary, "add"))
binary_operator("Sub", partial(core.binary, "sub"))
binary_operator("Mul", partial(core.binary, "mul"))
binary_operator("Div", lambda a, b: a / _divisor(b))
variadic_operator("Sum", partial(core.binary, "add"))
variadic_operator("Max", core.maximum)
variadic_operator("Min", core.minimum)


@operator("Erf", since=9)
def erf(x: Value) -> Value:
    return core.convert(core.unary("erf", x if dtypes.is_float(x.dtype) else core.widen(x)), x.dtype)


@operator("Mean")
def mean(first: Value, *rest: Value) -> Value:
    return core.convert(sum(map(core.widen, rest), core.widen(first)) / (1 + len(rest)), first.dtype)


@operator("Mod", since=10)
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    core.check_choice("fmod", fmod, (0, 1))
    rest = core.binary("rem", a, b := _divisor(b))
    if fmod or not (dtypes.is_float(a.dtype) or dtypes.is_signed(a.dtype)):
        return rest
    if core.holds_dims(rest):  # a remainder of symbolic sizes, which folds only if their signs are known
        same_sign = core.equal(a < 0, b < 0).data
        if same_sign is not None and same_sign.all():
            return rest
    if dtypes.is_integer(a.dtype):  # the limits change no result, but let its range be proved
        rest = core.where((rest < 0) & (b > 0), core.minimum(rest, -1) + core.maximum(b, 1), rest)
        return core.where((rest > 0) & (b < 0), core.maximum(rest, 1) + core.minimum(b, -1), rest)
    result = core.where(core.not_equal(rest, 0) & core.not_equal(rest < 0, b < 0), rest + b, rest)
    magnitude = abs(result)
    return core.where(core.equal(result, 0), core.where(b < 0, -magnitude, magnitude), result)


def power(x: Value, y: Value) -> Value:
    """Raises `x` to the power `y`. The result has the type of `x`."""
    exponent = _known_number(y)
    is_whole = dtypes.is_integer(x.dtype)
    if exponent.is_integer() and abs(exponent) <= _MAX_UNROLLED_EXPONENT and (exponent >= 0 or not is_whole):
        return core.broadcast_to(core.integer_pow(x, int(exponent)), core.broadcast_shapes(x.shape, y.shape))
    if is_whole and dtypes.is_integer(y.dtype):
        return _whole_power(*core.broadcast_together(x, y))
    wide = dtypes.FLOAT64 if is_whole or dtypes.FLOAT64 in (x.dtype, y.dtype) else dtypes.FLOAT32
    return core.convert(core.binary("pow", core.convert(x, wide), core.convert(y, wide)), x.dtype)


def _known_number(x: Value) -> float:
    """The value of `x` if it is one number that is known now, and otherwise NaN."""
    return float(x.data.item()) if x.data is not None and x.size == 1 and not core.holds_dims(x) else np.nan


def _whole_power(x: Value, y: Value) -> Value:
    """Raises an integer to an integer power exactly, by squaring.

    Past an exponent of 63 all bases but 0 and ±1 overflow, so only the exponent's parity is kept.
    """
    count = core.where(abs(y) > 63, 62 + (y & 1), abs(y))
    result, square = core.full(x.shape, 1, x.dtype), x
    for bit in range(6):
        result = core.where(core.not_equal(count & (1 << bit), 0), result * square, result)
        # Square only while it is needed: a constant base would fold into squares too large for 32 bits.
        square = square * core.where(count >= 2 << bit, square, 1)
    return core.where((y < 0) & core.not_equal(abs(x), 1), 0, result)


binary_operator("Pow", power)


@operator("Clip", since=11)
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Where `low` is above `high`, `high` wins."""
    for bound, limit in ((low, core.maximum), (high, core.minimum)):
        if bound is not None:
            x = limit(x, scalar("a bound", bound))
    return x


@operator("Clip")
def clip_1(x: Value, *, min: float | None = None, max: float | None = None) -> Value:
    return clip(x, *(None if bound is None else core.constant(bound, x.dtype) for bound in (min, max)))
