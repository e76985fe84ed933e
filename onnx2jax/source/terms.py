"""Terms: pieces of Python, as the nodes of a core graph, so that the same search finds their layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from onnx2jax import core
from onnx2jax.core import Op, TensorType, Value, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.reader.exporters import ModulePath

NUMBER = TensorType(dtypes.INT64, ())  # the type of a size, and of a term that is no tensor


class Level(IntEnum):
    """How tightly an expression binds, as in Python's table of precedence."""

    CONDITIONAL, COMPARISON, OR, XOR, AND, SHIFT, SUM, PRODUCT, UNARY, POWER, ATOM = range(-1, 10)


INFIX = {
    **dict.fromkeys(["==", "!=", "<", "<=", ">", ">="], Level.COMPARISON),
    **{"|": Level.OR, "^": Level.XOR, "&": Level.AND, "<<": Level.SHIFT, ">>": Level.SHIFT},
    **dict.fromkeys(["+", "-"], Level.SUM),
    **dict.fromkeys(["*", "/", "//", "@"], Level.PRODUCT),
}


@dataclass(frozen=True)
class Text(Op):
    """An expression. In its template, `{0}` is the first operand, and `{0:9}` is that at level 9 or above."""

    template: str
    level: Level
    results: tuple[TensorType, ...] = field(compare=False)
    hint: str = field(default="", compare=False)  # a name for its result
    is_number: bool = False  # whether it is a Python number, which takes the type of what it meets
    pattern: str = ""  # of the targets that it is assigned to; with one, it is a statement of its own

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return self.results


@dataclass(frozen=True, eq=False)
class Leaf(Op):
    """An entry of the params: an expression of weights, or a dict of those, such as a layer's."""

    content: Value | Mapping[str, Value]
    path: ModulePath  # in the model's modules; empty if the file does not tell
    kind: str  # its key, if it has no path

    def infer(self, *operands: TensorType) -> TensorType:
        return self.content.type if isinstance(self.content, Value) else NUMBER


def term(
    template: str,
    *operands: Value,
    type_: TensorType = NUMBER,
    level: Level = Level.ATOM,
    hint: str = "",
    is_number: bool = False,
) -> Value:
    return core.apply(Text(template, level, (type_,), hint, is_number), *operands)


def infix(sign: str, a: Value, b: Value, type_: TensorType = NUMBER, is_number: bool = False) -> Value:
    level = INFIX[sign]
    template = f"{{0:{level + (level == Level.COMPARISON or sign == '@')}}} {sign} {{1:{level + 1}}}"
    return term(template, a, b, type_=type_, level=level, is_number=is_number)


def is_literal(x: Value) -> bool:
    return isinstance(x.op, core.Constant)


def is_number(x: Value) -> bool:
    return is_literal(x) or (isinstance(x.op, Text) and x.op.is_number)


def literal(value: object, dtype: DType) -> str:
    """The shortest Python that gives this number, or nested list of numbers, in that type."""
    array = np.asarray(value)
    if array.ndim:
        return f"[{', '.join(literal(x, dtype) for x in array)}]"
    if dtype.kind == "c":
        return f"complex({literal(array.real, dtypes.FLOAT64)}, {literal(array.imag, dtypes.FLOAT64)})"
    if not dtypes.is_float(dtype):
        return repr(bool(array) if dtype == dtypes.BOOL else int(array))
    number = array.astype(dtypes.at_least_float32(dtype))[()]
    return repr(float(str(number))).replace("inf", "jnp.inf").replace("nan", "jnp.nan")


@dataclass(frozen=True)
class Code:
    """Python for an expression, which `format` puts in parentheses where it binds too loosely."""

    text: str
    level: Level = Level.ATOM

    def __format__(self, least: str) -> str:
        return self.text if self.level >= int(least or Level.CONDITIONAL) else f"({self.text})"
