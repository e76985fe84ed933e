"""Cases of elementwise operators, integer division and casts."""

import ml_dtypes
import numpy as np

from tests.differential.case import DTYPES, FLOATS, INTEGERS, exclude, onnx_type

_UNARY = (
    *("Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "BitwiseNot", "Ceil", "Cos", "Cosh", "Erf"),
    *("Exp", "Floor", "IsInf", "IsNaN", "Log", "Neg", "Not", "Reciprocal", "Round", "Sign", "Sin", "Sinh"),
    *("Sqrt", "Tan", "Tanh"),
)
_ACTIVATIONS = (
    *("Celu", "Elu", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu", "Selu", "Shrink"),
    *("Sigmoid", "Softplus", "Softsign", "Swish", "ThresholdedRelu"),
)
_BINARY = (
    *("Add", "And", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Div", "Equal", "Greater", "GreaterOrEqual"),
    *("Less", "LessOrEqual", "Mul", "Or", "Sub", "Xor"),
)
_NOT_FINITE = (np.nan, np.inf, -np.inf)


def _with_specials(c, shape, dtype):
    x = c.values(shape, dtype)
    return c.sprinkled(x, (*_NOT_FINITE, 0, 1, -1)) if dtype.kind == "f" and c.chance(0.3) else x


def _with_extremes(c, shape, dtype):
    """Integers up to the limits of their type, or of 32 bits."""
    limits = np.iinfo(f"{dtype.kind}{min(dtype.itemsize, 4)}")
    x = c.values(shape, dtype, 100)
    return c.sprinkled(x, (limits.min + 1, limits.max, limits.max // 3)) if c.chance() else x


def _operand_shapes(c, count):
    shape = c.shape()
    return [c.stretchable(shape) for _ in range(count)]


def unary(c):
    name = c.pick(*_UNARY)
    x = _with_specials(c, c.shape(), c.dtype(name))
    exclude(name == "BitwiseNot" and x.dtype == "uint64", "the high bits need x64")
    exclude(name == "Sign" and x.dtype == "float16" and np.isnan(x).any(), "ONNX Runtime gives 0 for it")
    c.node(name, x, detect_negative=c.flag(), detect_positive=c.flag())


def activation(c):
    name = c.pick(*_ACTIVATIONS)
    x = c.values(c.shape(), c.dtype(name))
    x = c.sprinkled(x, (-100, -20, 20, 100)) if x.dtype.kind == "f" and c.chance(0.2) else x
    numbers = {
        key: c.maybe(c.pick(0.25, 0.5, 1.0, 2.0)) for key in ("alpha", "beta", "gamma", "bias", "lambd")
    }
    exclude(x.dtype.kind == "u" and name == "Shrink", "a negative result has no unsigned value")
    c.node(name, x, approximate=c.pick(None, "none", "tanh"), **numbers)


def binary(c):
    name = c.pick(*_BINARY)
    dtype = c.dtype(name, FLOATS if name == "Div" else DTYPES)
    a, b = (_with_specials(c, shape, dtype) for shape in _operand_shapes(c, 2))
    exclude(name == "Sub" and dtype == "uint64", "a wrapped difference needs x64")
    c.node(name, a, b)


def variadic(c):
    name = c.pick("Max", "Min", "Sum", "Mean")
    dtype, count = c.dtype(name), c.between(1, 3)
    shapes = _operand_shapes(c, count) if c.opset >= 8 else [c.shape()] * count
    c.node(name, *(_with_specials(c, shape, dtype) for shape in shapes))


def power(c):
    base_shape, exponent_shape = _operand_shapes(c, 2)
    x = c.values(base_shape, c.dtype("Pow"), 5)
    y = c.values(exponent_shape, c.dtype("Pow", operand=1) if c.opset >= 12 else x.dtype, 4)
    if x.dtype.kind != "f":  # a power that the integer type cannot hold is undefined
        y = np.asarray(np.round(abs(y)).clip(max=9))
    elif x.dtype == np.float64:  # with x64 off it runs as float32, which a float16 activation would overflow
        y = np.asarray(y.clip(max=9) if y.dtype.kind == "u" else y.clip(-9, 9))
    c.node("Pow", x, y)


def prelu(c):
    x = c.values(c.shape(), c.dtype("PRelu"))
    c.node("PRelu", x, c.values(c.stretchable(x.shape), x.dtype))


def where(c):
    dtype = c.dtype("Where", operand=1)
    condition, a, b = _operand_shapes(c, 3)
    c.node("Where", c.values(condition, bool), _with_specials(c, a, dtype), _with_specials(c, b, dtype))


def clip(c):
    x = c.values(c.shape(), c.dtype("Clip"))
    low, high = (c.maybe(c.values((), x.dtype), 0.7) for _ in range(2))
    if c.opset >= 11:
        c.node("Clip", x, low, high)
    else:
        c.node("Clip", x, min=c.maybe(-0.5), max=c.maybe(0.75))


def integer_division(c):
    name = c.pick("Div", "Mod")
    dtype = c.dtype(name, INTEGERS)
    a, b = (_with_extremes(c, shape, dtype) for shape in _operand_shapes(c, 2))
    c.node(name, a, np.where(b == 0, dtype.type(3), b), fmod=c.flag())


def float_remainder(c):
    dtype = c.dtype("Mod", FLOATS)
    c.node("Mod", *(_with_specials(c, shape, dtype) for shape in _operand_shapes(c, 2)), fmod=1)


def bit_shift(c):
    dtype = c.dtype("BitShift")
    a, b = (c.values(shape, dtype, 7) for shape in _operand_shapes(c, 2))
    c.node("BitShift", a, b, direction=c.pick("LEFT", "RIGHT"))


def cast(c):
    source, target = c.dtype("Cast"), np.dtype(c.pick(*DTYPES))
    if source.kind in "iu":
        x = _with_extremes(c, c.shape(), source)
    elif source.kind == "f" and target.kind in "iu":  # a value out of range is undefined
        x = np.asarray(c.values(c.shape(), source) * 20).clip(-127 * (target.kind == "i"), 127)
    else:
        x = _with_specials(c, c.shape(), source)
    exclude(target.itemsize == 8 and (x.astype(target) != x.astype(f"{target.kind}4")).any(), "it needs x64")
    if c.chance(0.8):
        c.node("Cast", x, to=onnx_type(target))
    else:
        c.node("CastLike", x, c.values(c.shape(), target))


def narrow_float_cast(c):
    """There and back, since ONNX Runtime returns none of these types to NumPy."""
    names = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
    name = c.pick("bfloat16", *names)
    exclude(c.opset < (13 if name == "bfloat16" else 19), "the type is not in this opset")
    x = np.asarray(c.values(c.shape()) * np.float32(c.pick(1e-2, 1, 300, 4e4)))
    saturate = c.flag() if name in names else None
    low, high = {"float8_e5m2": (61440, 65536), "float8_e4m3fn": (480, 496)}.get(name, (0, 0))
    is_just_over = ((abs(x) >= low) & (abs(x) < high)).any()
    exclude(
        is_just_over and saturate == 0, "just over the range, ONNX Runtime departs from the specification"
    )
    narrow = c.node("Cast", x, to=onnx_type(getattr(ml_dtypes, name)), saturate=saturate)
    c.node("Cast", narrow, to=onnx_type("float32"))


def quantize(c):
    x = c.values(c.shape(1), "float32")
    axis, dtype = c.axis(x.ndim), c.pick("int8", "uint8")
    shape = [x.shape[axis]] if c.opset >= 13 and c.chance() else []
    scale = np.asarray(2.0 ** c.rng.integers(-7, 2, shape), np.float32)
    zero = c.maybe(c.values(shape, dtype, 100), 0.8)
    if c.chance():
        c.node("QuantizeLinear", x, scale, zero, axis=axis)
    else:
        c.node("DequantizeLinear", c.values(x.shape, dtype, 127), scale, zero, axis=axis)


FAMILIES = {
    "elementwise": (unary, unary, activation, binary, binary, variadic, power, prelu, where, clip),
    "division and casts": (
        *(integer_division, integer_division, float_remainder, bit_shift),
        *(cast, cast, quantize),
    ),
}
