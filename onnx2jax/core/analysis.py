"""What can be proved about integers that are only known at run time."""

import math
from functools import cache

from onnx2jax.core import dtypes
from onnx2jax.core.dim import Dim, Size, symbol
from onnx2jax.core.elementwise import Binary, Convert
from onnx2jax.core.graph import Parameter, Value
from onnx2jax.core.intervals import Interval, result_range, whole_range
from onnx2jax.core.layout import Broadcast, Concat, Reshape, Slice
from onnx2jax.core.runtime_checks import Check

_DEPTH = 12
_RUNTIME = "\0"  # begins the names of symbols that stand for run-time values


def element(x: Value, index: int = 0, depth: int = _DEPTH) -> Size:
    """An element of an integer scalar or vector, as a polynomial over the values it is computed from."""
    if x.data is not None:
        known = x.data.flat[index]
        return known if isinstance(known, Dim) else int(known)
    inputs = x.node.inputs
    if isinstance(x.op, Check):
        return element(inputs[0], index, depth)
    if depth and x.rank <= 1 and all(y.rank <= 1 and y.dtype in (dtypes.INT32, dtypes.INT64) for y in inputs):
        match x.op:
            case Reshape() | Convert(dtypes.INT64 | dtypes.INT32):
                return element(inputs[0], index, depth - 1)
            case Broadcast() if inputs[0].size == 1:
                return element(inputs[0], 0, depth - 1)
            case Slice((int(start),), _, (step,)):
                return element(inputs[0], start + index * step, depth - 1)
            case Concat():
                for part in inputs:
                    if index < part.size:
                        return element(part, index, depth - 1)
                    index -= int(part.size)
            case Binary("add" | "sub" | "mul" as name):
                a, b = (element(y, index, depth - 1) for y in inputs)
                return a + b if name == "add" else a - b if name == "sub" else a * b
    label = f"{_RUNTIME}{x.node.serial}.{x.node.outputs.index(x)}.{index}"
    return symbol(label, *(x.op.limits if isinstance(x.op, Parameter) else (-math.inf, math.inf)))


def is_size(polynomial: Size) -> bool:
    """True if a polynomial from `element` depends on shapes alone, and on no run-time value."""
    return not isinstance(polynomial, Dim) or not any(s.startswith(_RUNTIME) for s in polynomial.symbols)


def difference(a: Value, b: Value) -> Size | None:
    """a - b for two integer scalars, as a size. None if their run-time parts do not cancel."""
    result = element(a) - element(b)
    return result if is_size(result) else None


def value_range(x: Value) -> tuple[int, int]:
    """The least and the greatest element that an integer tensor can have, judged by the ops that made it."""

    @cache
    def search(y: Value, depth: int) -> Interval:
        if not depth:
            return whole_range(y.dtype)
        return result_range(y, lambda operand: search(operand, depth - 1), lambda _: True)

    found = search(x, _DEPTH)
    return found.low, found.high
