"""Comparisons, logic and bit operations."""

from functools import partial

from onnx2jax import core
from onnx2jax.core import Value, dtypes
from onnx2jax.ops.elementwise.arithmetic import binary_operator, unary_operator
from onnx2jax.ops.registry import operator

binary_operator("Equal", core.equal)
binary_operator("Less", lambda a, b: a < b)
binary_operator("Greater", lambda a, b: a > b)
binary_operator("LessOrEqual", lambda a, b: a <= b, since=12)
binary_operator("GreaterOrEqual", lambda a, b: a >= b, since=12)
for _prefix, _since in (("", 1), ("Bitwise", 18)):
    unary_operator(f"{_prefix}Not", partial(core.unary, "not"), _since)
    binary_operator(f"{_prefix}And", partial(core.binary, "and"), _since)
    binary_operator(f"{_prefix}Or", partial(core.binary, "or"), _since)
    binary_operator(f"{_prefix}Xor", partial(core.binary, "xor"), _since)


@operator("Where", since=9)
def where(condition: Value, a: Value, b: Value) -> Value:
    return core.where(condition, a, b)


@operator("IsNaN", since=9)
def is_nan(x: Value) -> Value:
    return core.is_nan(core.widen(x))


@operator("IsInf", since=10)
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    result = core.full(x.shape, False, dtypes.BOOL)
    for wanted, infinity in ((detect_negative, -float("inf")), (detect_positive, float("inf"))):
        if wanted:
            result = result | core.equal(core.widen(x), infinity)
    return result


@operator("BitShift", since=11)
def bit_shift(x: Value, amount: Value, *, direction: str) -> Value:
    core.check_choice("direction", direction, ("LEFT", "RIGHT"))
    return core.binary("shift_left" if direction == "LEFT" else "shift_right", x, amount)
