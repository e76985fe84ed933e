"""Formulas: the elementwise steps, and the reductions of a row, that a kernel computes in registers."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from onnx2jax.core.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from onnx2jax.core.elementwise import Binary, Compare, Convert, IntegerPow, Select, Unary
from onnx2jax.core.graph import Node, Op
from onnx2jax.core.kernels.views import View

INT16: DType = np.dtype(np.int16)
TYPES = (FLOAT32, FLOAT16, INT32, INT16, INT8, UINT8, BOOL)

_ON_FLOATS = {
    "neg", "abs", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "expm1", "log", "logistic", "tanh", "erf",
    "add", "sub", "mul", "div", "approximate_div", "max", "min", "sub_peak", "logaddexp",
}  # fmt: skip
_NAMES = {
    FLOAT32: _ON_FLOATS,
    FLOAT16: {"rounded"},
    INT32: {"add", "sub", "mul", "max", "min"},
    BOOL: {"not", "and", "or", "xor"},
}
_MAX_EXPONENT = 4


@dataclass(frozen=True)
class Number:
    """A constant. A float is held as its bits in float32, so that NaN equals itself."""

    bits: int


@dataclass(frozen=True)
class Given:
    """What the kernel itself has computed, such as the sums of a product."""


class Step(NamedTuple):
    op: Op | View | Number | Given  # a View is read, and a Reduce combines a row's columns
    operands: tuple[int, ...]  # the places of earlier steps
    dtype: DType


Formula: TypeAlias = tuple[Step, ...]  # its last step is its result


def is_step(node: Node) -> bool:
    """Whether a formula can compute this elementwise node."""
    if not all(x.dtype in TYPES for x in (*node.inputs, *node.outputs)):
        return False
    match node.op:
        case Unary(name) | Binary(name):
            return name in _NAMES.get(node.outputs[0].dtype, ())
        case IntegerPow(exponent):
            return node.outputs[0].dtype == FLOAT32 and 1 <= exponent <= _MAX_EXPONENT
        case Compare():
            return node.inputs[0].dtype != BOOL
    return isinstance(node.op, Select | Convert)
