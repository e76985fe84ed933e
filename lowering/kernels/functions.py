"""Elementary functions on vectors, each within a few units in the last place. They all keep a NaN.

The coefficients are minimax fits of the relative error, on the ranges that the comments give.
"""

import math
from collections.abc import Sequence

from onnx2jax.lowering.kernels.vectors import Vector

_LN2_HIGH = 0.693359375  # it has few bits, so its product with a small integer is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # a sum with it keeps no fraction, and has the integer in its lowest bits
_EXPM1 = 0.49999997, 0.16666543, 0.0416672, 0.008366538, 0.0013882518  # (e^r - 1 - r) / r², |r| ≤ ln 2 / 2
_LOG = 0.66666776, 0.39977527, 0.29872152  # (2 atanh(s) - 2s) / s³ by s², |s| ≤ 0.172
# erf(x) / x by x², as a quotient, for |x| ≤ _ERF_END. Beyond it, erf rounds to ±1.
_ERF_TOP = 1.1283791, 0.19040701, 0.0527488, 0.0037656415, 0.00028488357, 2.0500868e-06
_ERF_BOTTOM = 1.0, 0.50207657, 0.11410934, 0.014969265, 0.001162542, 3.8091755e-05
_ERF_END = 3.92


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    y = x.of(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        y = y.fma(x, coefficient)
    return y


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """Writes x as n ln 2 + r, and gives r and 2ⁿ⁻¹. Halving lets n reach 128, and makes the least power 0."""
    shifted = x.fma(1 / math.log(2), _ROUNDER + 126)
    n = shifted - (_ROUNDER + 126)
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return r, shifted.cast("bitcast", "i32").apply("shl", 23).cast("bitcast", "float")


def exp(x: Vector, *, may_overflow: bool = True) -> Vector:
    x = x.at_least(-87.5)
    r, half = _reduced(x.at_most(89) if may_overflow else x)
    return _polynomial(r, [2, 2, *(2 * c for c in _EXPM1)]) * half


def expm1(x: Vector) -> Vector:
    r, half = _reduced(x.at_least(-20).at_most(89))
    return half.fma((r * r).fma(_polynomial(r, _EXPM1), r), half - 0.5) * 2


def logistic(x: Vector) -> Vector:
    return 1 / (exp(-x) + 1)


def tanh(x: Vector) -> Vector:
    r, half = _reduced((abs(x) * 2).at_most(20))
    grown = half.fma((r * r).fma(_polynomial(r, _EXPM1), r), half - 0.5)  # half of e^2x - 1
    return (grown / (grown + 1)).intrinsic("copysign", x)


def erf(x: Vector) -> Vector:
    size, square = abs(x), x * x
    y = (size * _polynomial(square, _ERF_TOP) / _polynomial(square, _ERF_BOTTOM)).at_most(1)
    return (size > _ERF_END).choose(x.of(1), y).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    """Writes x as 2ⁿ m with m near 1, and takes log m as 2 atanh((m - 1) / (m + 1))."""
    bits = x.cast("bitcast", "i32")
    n = (bits - 0x3F3504F3).apply("ashr", 23)  # those are the bits of √½
    m, power = (bits - n.apply("shl", 23)).cast("bitcast", "float"), n.cast("sitofp", "float")
    y = power.fma(_LN2_HIGH, power.fma(_LN2_LOW, _twice_atanh((m - 1) / (m + 1))))
    y = x.compare("eq", 0).choose(x.of(-math.inf), (x < math.inf).choose(y, x))
    return (x < 0).choose(x.of(math.nan), y)


def _twice_atanh(s: Vector) -> Vector:
    square = s * s
    return (square * s).fma(_polynomial(square, _LOG), s * 2)


def logaddexp(a: Vector, b: Vector) -> Vector:
    gap = a.compare("eq", b).choose(a.of(0), a - b)  # equal infinities have no difference
    small = exp(-abs(gap), may_overflow=False)
    # log(1 + small), taken around 1 or around 2, whichever is nearer.
    is_near_one = small < math.sqrt(2) - 1
    s = is_near_one.choose(small, small - 1) / (small + is_near_one.choose(a.of(2), 3))
    return a.at_least(b) + (_twice_atanh(s) + is_near_one.choose(a.of(0), math.log(2)))


def maximum(a: Vector, b: Vector) -> Vector:
    return b.compare("ne", b).choose(b, a.at_least(b))


def minimum(a: Vector, b: Vector) -> Vector:
    return b.compare("ne", b).choose(b, a.at_most(b))
