"""What can be proved about integers that are only known at run time."""

import math

from onnx2jax.core import dtypes
from onnx2jax.core.dim import Dim, Size, symbol
from onnx2jax.core.elementwise import Binary, Convert, Select, Unary
from onnx2jax.core.graph import Parameter, Value, holds_dims
from onnx2jax.core.indexing import Gather
from onnx2jax.core.layout import Broadcast, Concat, Pad, Reshape, Reverse, Slice, Transpose

_DEPTH = 12
_RUNTIME = "\0"  # begins the names of symbols that stand for run-time values

Interval = tuple[float, float]


def element(x: Value, index: int = 0, depth: int = _DEPTH) -> Size:
    """An element of an integer scalar or vector, as a polynomial over the values it is computed from."""
    if x.data is not None:
        known = x.data.flat[index]
        return known if isinstance(known, Dim) else int(known)
    inputs = x.node.inputs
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
    """Whether a result of `element` depends on shapes alone."""
    return not isinstance(polynomial, Dim) or not any(s.startswith(_RUNTIME) for s in polynomial.symbols)


def difference(a: Value, b: Value) -> Size | None:
    """a - b for integer scalars, if what they share cancels and leaves a size."""
    result = element(a) - element(b)
    return result if is_size(result) else None


def value_range(x: Value, depth: int = _DEPTH) -> Interval:
    """Bounds on the elements of an integer tensor, from the types it was converted from."""
    whole = dtypes.finite_range(x.dtype)
    if x.data is not None and x.data.size and not holds_dims(x):
        return int(x.data.min()), int(x.data.max())
    if not depth or not all(dtypes.is_integer(y.dtype) for y in x.node.inputs[isinstance(x.op, Select) :]):
        return whole

    def operand(index: int) -> Interval:
        return value_range(x.node.inputs[index], depth - 1)

    match x.op:
        case Convert() | Reshape() | Transpose() | Broadcast() | Slice() | Reverse() | Gather(in_range=True):
            low, high = operand(0)
        case Pad() | Select():
            (a, b), (c, d) = operand(-2), operand(-1)
            low, high = min(a, c), max(b, d)
        case Unary("neg"):
            low, high = -operand(0)[1], -operand(0)[0]
        case Binary("add" | "sub" as name):
            (a, b), (c, d) = operand(0), operand(1)
            low, high = (a + c, b + d) if name == "add" else (a - d, b - c)
        case _:
            return whole
    return (low, high) if whole[0] <= low and high <= whole[1] else whole
