"""Ops that treat each element on its own."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from onnx2jax.core import dim, dtypes
from onnx2jax.core.checks import broadcast_shapes, common_dtype, common_shape
from onnx2jax.core.dim import Dim, Size
from onnx2jax.core.dtypes import BOOL, COMPLEX64, COMPLEX128, FLOAT32, FLOAT64, STRING, Array, DType
from onnx2jax.core.errors import ShapeError, Undecided
from onnx2jax.core.graph import Op, Operand, TensorType, Value, apply
from onnx2jax.core.layout import broadcast_to
from onnx2jax.core.sources import constant

UnaryName: TypeAlias = Literal[
    "neg", "abs", "sign", "not", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p",
    "logistic", "erf", "erfc", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh",
    "acosh", "atanh", "real", "imag", "stop_gradient", "rounded",
]  # fmt: skip
BinaryName: TypeAlias = Literal[
    "add", "sub", "mul", "div", "rem", "pow", "max", "min", "logaddexp", "and", "or", "xor", "shift_left",
    "shift_right", "complex", "sub_peak", "approximate_div",
]  # fmt: skip
CompareName: TypeAlias = Literal["eq", "ne", "lt", "le"]

# The kinds of element an op accepts: bool, integer, float, complex. Those not listed take "fc".
_KINDS = {
    **dict.fromkeys(["neg", "abs", "sign", "add", "sub", "mul", "div"], "ifc"),
    **dict.fromkeys(["not", "and", "or", "xor"], "bi"),
    **dict.fromkeys(["max", "min", "stop_gradient"], "bif"),
    **dict.fromkeys(["shift_left", "shift_right"], "i"),
    **dict.fromkeys(["real", "imag"], "c"),
    "rem": "if",
}


def check_kind(name: str, x: TensorType, kinds: str) -> None:
    kind = "f" if dtypes.is_float(x.dtype) else "i" if dtypes.is_integer(x.dtype) else x.dtype.kind
    if kind not in kinds:
        raise ShapeError(f"{name} is not defined for {x}")


def _divide(a: Array, b: Array) -> Array | None:
    if not dtypes.is_integer(a.dtype):
        return np.asarray(a / b)
    return np.asarray((a - np.fmod(a, b)) // b) if b.all() else None


def _divide_sizes(a: Size, b: Size) -> Size:
    """Divides sizes toward zero. A symbolic divisor may be 0 only where the model is invalid anyway.

    Where a sign is unknown, `<` raises Undecided.
    """
    sign = dim.product(-1 if dim.at_most(x, 0) or x < 0 else 1 for x in (a, b))
    return sign * (dim.max_size(a, -a) // dim.max_size(b, -b))


def _known(answer: bool | None) -> bool:
    if answer is None:
        raise Undecided
    return answer


_NUMPY: dict[str, Callable[..., Array | None]] = {
    "neg": np.negative, "abs": np.abs, "sign": np.sign, "not": np.invert, "floor": np.floor, "ceil": np.ceil,
    "round": np.rint, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "stop_gradient": np.asarray,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "pow": np.power, "max": np.maximum,
    "min": np.minimum, "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "rem": lambda a, b: np.fmod(a, b) if b.all() else None, "rsqrt": lambda a: 1 / np.sqrt(a),
    "rounded": np.asarray, "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "shift_right": lambda a, b: a >> b if a.dtype == dtypes.UINT8 else None,  # as packed codes need
}  # fmt: skip
_SYMBOLIC: dict[str, Callable[..., Size]] = {
    "neg": operator.neg, "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": _divide_sizes,
    "max": dim.max_size, "min": dim.min_size,
    "lt": lambda a, b: not _known(dim.at_most(b, a)), "le": lambda a, b: _known(dim.at_most(a, b)),
    "abs": lambda a: dim.max_size(a, -a),
    "rem": lambda a, b: a - _divide_sizes(a, b) * b,
    "eq": lambda a, b: _known(dim.same_size(a, b)),
    "ne": lambda a, b: not _known(dim.same_size(a, b)),
}  # fmt: skip


def _fold(name: str, operands: tuple[Array, ...]) -> Array | None:
    if not any(x.dtype == STRING and any(isinstance(e, Dim) for e in x.flat) for x in operands):
        return _NUMPY[name](*operands) if name in _NUMPY else None
    if name not in _SYMBOLIC:
        return None
    try:
        return np.asarray(np.frompyfunc(_SYMBOLIC[name], len(operands), 1)(*operands), dtype=object)
    except Undecided:
        return None


class Elementwise(Op):
    """An op that treats each element on its own. All operands have the result's shape."""


@dataclass(frozen=True)
class Unary(Elementwise):
    """An op on one operand.

    `round` goes to the nearest even number on ties. For `rounded`, see the function of that name.
    """

    name: UnaryName
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        check_kind(self.name, x, _KINDS.get(self.name, "fc"))
        if x.dtype.kind == "c" and self.name in ("abs", "real", "imag"):
            return TensorType(FLOAT32 if x.dtype == COMPLEX64 else FLOAT64, x.shape)
        return x

    def fold(self, *operands: Array) -> Array | None:
        return _fold(self.name, operands)


@dataclass(frozen=True)
class Binary(Elementwise):
    """An op on two operands of one type.

    `div` of floats is correctly rounded. `div` of integers and `rem` truncate, as in C. `shift_right` keeps
    the sign, and `max` and `min` keep NaN. `approximate_div` may be off in its last bits, but fuses better.

    `sub_peak` subtracts from x its own maximum, which gets no gradient. It is exactly 0 at the peak.
    """

    name: BinaryName
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        a, b = operands
        dtype = common_dtype(self.name, a, b)
        check_kind(self.name, a, _KINDS.get(self.name, "fc"))
        if self.name == "complex":
            dtype = COMPLEX128 if dtype == FLOAT64 else COMPLEX64
        return TensorType(dtype, common_shape(self.name, a.shape, b.shape))

    def fold(self, *operands: Array) -> Array | None:
        return _fold(self.name, operands)


@dataclass(frozen=True)
class IntegerPow(Elementwise):
    """Raises to a fixed whole power by repeated multiplication, so the derivative exists for any base."""

    exponent: int

    def infer(self, *operands: TensorType) -> TensorType:
        check_kind("pow", operands[0], "ifc" if self.exponent >= 0 else "fc")
        return operands[0]

    def fold(self, *operands: Array) -> Array:
        return np.asarray(operands[0] ** self.exponent)


@dataclass(frozen=True)
class Compare(Elementwise):
    name: CompareName
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        common_dtype("a comparison", *operands)
        return TensorType(BOOL, common_shape("a comparison", *(x.shape for x in operands)))

    def fold(self, *operands: Array) -> Array | None:
        return _fold(self.name, operands)


@dataclass(frozen=True)
class Select(Elementwise):
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        check_kind("a condition", operands[0], "b")
        shape = common_shape("select", *(x.shape for x in operands))
        return TensorType(common_dtype("select", *operands[1:]), shape)

    def fold(self, *operands: Array) -> Array:
        return np.asarray(np.where(*operands))


@dataclass(frozen=True)
class HidePadding(Select):
    """The select that hides the padding from a softmax, wherever an index is not below the real size.

    So attention may stop at that size.
    """


@dataclass(frozen=True)
class SpareRows(Elementwise):
    """Returns its first operand, a product, whose rows are padding where the second is false.

    So a kernel may leave those sums out.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        return operands[0]


@dataclass(frozen=True)
class Convert(Elementwise):
    """Converts each element to `dtype`.

    A float rounds to the nearest float, or is truncated to an integer and saturates. An integer wraps. A
    conversion to 16-bit floats only declares the type: see `rounded` for where such values round.
    """

    dtype: DType
    folds_dims = True

    def infer(self, *operands: TensorType) -> TensorType:
        if STRING in (self.dtype, operands[0].dtype):
            raise ShapeError(f"cannot compute with {operands[0]} as {dtypes.dtype_name(self.dtype)}")
        return TensorType(self.dtype, operands[0].shape)

    def fold(self, *operands: Array) -> Array | None:
        (x,) = operands
        if x.dtype == STRING:  # Dims stay integers, so that arithmetic on them is always exact
            return x if self.dtype in (dtypes.INT32, dtypes.INT64) else None
        if x.dtype.kind not in "biuf" or self.dtype.kind not in "biuf":
            return None
        if x.dtype.kind == "f" and self.dtype.kind in "iu":
            low, high = dtypes.finite_range(self.dtype)
            if not ((x.astype(FLOAT64) >= low) & (x.astype(FLOAT64) < high)).all():
                return None
        return x if self.dtype == dtypes.FLOAT16 else x.astype(self.dtype)


@dataclass(frozen=True)
class WithGradient(Elementwise):
    """Returns its first operand, but with the derivatives of the second, a float called the surrogate.

    Only gradients read the surrogate. The first operand may be a quantized tensor, which in JAX can have no
    gradient of its own.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        y, surrogate = operands
        return TensorType(y.dtype, common_shape("a surrogate", y.shape, surrogate.shape))


@dataclass(frozen=True)
class Bitcast(Elementwise):
    """The same bits as another type of the same width."""

    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        if dtypes.bit_width(x.dtype) != dtypes.bit_width(self.dtype):
            raise ShapeError(f"cannot reinterpret {x} as {self.dtype}: the widths differ")
        return TensorType(self.dtype, x.shape)


def _typed(*operands: Operand) -> list[Value]:
    """Turns the operands that are numbers into constants, of the type of the first Value among them."""
    dtype = next((x.dtype for x in operands if isinstance(x, Value)), None)
    return [x if isinstance(x, Value) else constant(x, dtype) for x in operands]


def broadcast_together(*values: Value) -> list[Value]:
    if len(shapes := dict.fromkeys([x.shape for x in values])) == 1:
        return list(values)
    shape = broadcast_shapes(*shapes)
    return [broadcast_to(x, shape) for x in values]


def unary(name: UnaryName, x: Value) -> Value:
    return apply(Unary(name), x)


def binary(name: BinaryName, a: Operand, b: Operand) -> Value:
    return apply(Binary(name), *broadcast_together(*_typed(a, b)))


def compare(name: CompareName, a: Operand, b: Operand) -> Value:
    return apply(Compare(name), *broadcast_together(*_typed(a, b)))


def where(condition: Value, a: Operand, b: Operand) -> Value:
    """`a` where `condition` holds, and else `b`. One of the two must be a Value, to give the type."""
    return apply(Select(), *broadcast_together(condition, *_typed(a, b)))


def convert(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply(Convert(dtype), x)


def widen(x: Value) -> Value:
    """`x` in at least float32."""
    return convert(x, dtypes.at_least_float32(x.dtype))


def rounded(x: Value) -> Value:
    """Rounds a 16-bit float to the precision of its type, as an explicit Cast does to its input and result.

    Otherwise 16-bit floats are computed in float32, until a product, a convolution or an output takes them.
    """
    if x.dtype not in dtypes.HALF_FLOATS:
        return x
    return unary("rounded", x) if x.data is None else constant(x.data, x.dtype)


def with_gradient(y: Value, surrogate: Value) -> Value:
    """`y`, with the derivatives of `surrogate`."""
    if y.data is not None:
        return y
    dtype = y.dtype if y.dtype in dtypes.STANDARD_FLOATS else FLOAT32
    return apply(WithGradient(), y, convert(surrogate, dtype))


def bitcast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else apply(Bitcast(dtype), x)


def integer_pow(x: Value, exponent: int) -> Value:
    return apply(IntegerPow(exponent), x)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def is_nan(x: Value) -> Value:
    return not_equal(x, x)


exp, log, sqrt, rsqrt = (partial(unary, name) for name in ("exp", "log", "sqrt", "rsqrt"))
tanh, sigmoid, floor, ceil = (partial(unary, name) for name in ("tanh", "logistic", "floor", "ceil"))
stop_gradient = partial(unary, "stop_gradient")
maximum, minimum = partial(binary, "max"), partial(binary, "min")
equal, not_equal = partial(compare, "eq"), partial(compare, "ne")
