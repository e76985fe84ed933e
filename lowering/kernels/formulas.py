"""Writes the code of a formula, a vector of columns at a time."""

import math
import operator
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from functools import reduce

import numpy as np

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import BOOL, FLOAT16, FLOAT32, DType
from onnx2jax.core.kernels.formulas import Formula, Given, Number, Step
from onnx2jax.core.kernels.views import View
from onnx2jax.lowering.kernels import functions
from onnx2jax.lowering.kernels.ir import Index, least
from onnx2jax.lowering.kernels.plans import Task
from onnx2jax.lowering.kernels.vectors import Pointer, Vector, full

_FUNCTIONS: Mapping[str, Callable[..., Vector]] = {
    **{name: getattr(operator, name) for name in ("neg", "abs", "add", "sub", "mul")},
    **{
        name: getattr(functions, name)
        for name in ("exp", "expm1", "log", "logistic", "tanh", "erf", "logaddexp")
    },
    "div": operator.truediv,
    "approximate_div": operator.truediv,
    "sub_peak": operator.sub,
    "rsqrt": lambda x: 1 / x.intrinsic("sqrt"),
    "round": lambda x: x.intrinsic("roundeven"),
    "rounded": lambda x: x,  # a conversion to 16 bits always rounds
    "not": lambda x: x.apply("xor", 1),
    "max": functions.maximum,
    "min": functions.minimum,
}
_COSTLY = {"exp", "expm1", "log", "logistic", "tanh", "erf", "logaddexp"}


def cost(formula: Formula) -> int:
    """About how many instructions a formula takes for one vector."""
    names = (getattr(step.op, "name", "") for step in formula if not isinstance(step.op, Number | Given))
    return 1 + sum(18 if name in _COSTLY else 1 for name in names)


def vectors(
    task: Task, columns: int, carry: MutableSequence[Vector] | None = None, *, end: Index | None = None
) -> Iterator[tuple[Index, int]]:
    """Loops over a row, and gives each vector's first column and its number of real lanes.

    With `end`, the vectors that lie wholly beyond that column are left out.
    """
    whole, rest = columns - columns % task.lanes, columns % task.lanes
    for column in task.range(0, whole if end is None else least(end, whole), task.lanes, carry):
        yield column, task.lanes
    if rest:
        with task.when(task.integer(columns if end is None else end) > whole, carry):
            yield whole, rest


class Row:
    """A formula on one row. `known` has the values of the steps that are the same in every column."""

    def __init__(self, task: Task, formula: Formula, row: Index) -> None:
        self.task, self.formula, self.known = task, formula, dict[int, Vector]()
        self.stored: dict[int, Pointer] = {}  # the rows that steps are read from
        for i, step in enumerate(formula):
            if isinstance(step.op, View) and step.op.steps[0]:
                self.stored[i] = task.row(step.op, row)
            elif isinstance(step.op, View):
                self.known[i] = task.row(step.op, row).splat()

    def value(self, i: int, column: Index, live: int, found: dict[int, Vector]) -> Vector:
        """The value of a step. `found` has those that were computed for these columns, and gets more."""
        if i in self.known:
            return self.known[i]
        if i not in found and i in self.stored:
            found[i] = (self.stored[i] + column).load(live)
        elif i not in found:
            operands = [self.value(j, column, live, found) for j in self.formula[i].operands]
            found[i] = self._computed(self.formula[i], operands)
        return found[i]

    def finish(self, sums: Vector, column: Index, live: int) -> Vector:
        """The result of a formula that has no reduction."""
        given = {i: sums for i, step in enumerate(self.formula) if isinstance(step.op, Given)}
        return self.value(len(self.formula) - 1, column, live, given)

    def _computed(self, step: Step, xs: Sequence[Vector]) -> Vector:
        sources = [self.formula[i] for i in step.operands]
        match step.op:
            case Number(bits) if step.dtype.kind == "f":
                return full(self.task, float(np.int32(bits).view(np.float32)))
            case Number(bits):
                return full(self.task, bits, "i1" if step.dtype == BOOL else "i32")
            case core.Binary("max" | "min" as name) if not _may_be_nan(sources[0]) or not _may_be_nan(
                sources[1]
            ):
                x, bound = xs[::-1] if _may_be_nan(sources[1]) else xs
                return x.at_least(bound) if name == "max" else x.at_most(bound)
            case core.Unary("exp") if sources[0].op == core.Binary("sub_peak"):
                return functions.exp(xs[0], may_overflow=False)
            case core.Binary("and" | "or" | "xor" as name):
                return xs[0].apply(name, xs[1])
            case core.Unary(name) | core.Binary(name):
                return _FUNCTIONS[name](*xs) if name in _FUNCTIONS else xs[0].intrinsic(name)
            case core.Compare(name):
                return xs[0].compare(name, xs[1])
            case core.IntegerPow(exponent):
                return reduce(operator.mul, [xs[0]] * exponent)
            case core.Convert(dtype):
                return _converted(xs[0], sources[0].dtype, dtype)
        assert isinstance(step.op, core.Select), step
        return xs[0].choose(xs[1], xs[2])


def _may_be_nan(step: Step) -> bool:
    is_number = isinstance(step.op, Number) and not math.isnan(np.int32(step.op.bits).view(np.float32))
    return step.dtype == FLOAT32 and not is_number


def _converted(x: Vector, source: DType, dtype: DType) -> Vector:
    """Converts as `core.Convert` does: a float saturates and NaN gives 0, and an integer wraps."""
    if dtype == BOOL:
        return x if source == BOOL else x.compare("ne", 0)
    if source == BOOL:
        x = x.cast("zext", "i32")
    if dtype.kind == "f":
        x = x.cast("sitofp", "float")
        return x.cast("fptrunc", "half").cast("fpext", "float") if dtype == FLOAT16 else x
    if source.kind == "f":
        low, high = dtypes.finite_range(dtype)
        inside = x.compare("eq", x).choose(x, 0).at_least(low).at_most(min(high, 2**31 - 128))
        y = inside.cast("fptosi", "i32")
        return (x < 2**31).choose(y, (x > 0).choose(y.of(high), 0)) if dtype.itemsize == 4 else y
    return x.cast("trunc", f"i{8 * dtype.itemsize}").cast("zext" if dtype.kind == "u" else "sext", "i32")
