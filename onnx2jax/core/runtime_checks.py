"""Conditions on a tensor's values that only a run can decide, such as that an index is in range."""

from dataclasses import dataclass
from itertools import accumulate

from onnx2jax.core.checks import check_shape
from onnx2jax.core.dim import Dim, Size, at_most, exceeds
from onnx2jax.core.dtypes import INT32, INT64, Array, is_signed
from onnx2jax.core.elementwise import Binary, Convert, Elementwise, check_kind, convert
from onnx2jax.core.errors import ShapeError
from onnx2jax.core.graph import Node, TensorType, Value, apply, holds_dims
from onnx2jax.core.layout import Broadcast, Concat, Reshape, Reverse, Slice, Transpose
from onnx2jax.core.reduction import ArgReduce, TopK
from onnx2jax.core.sources import Iota

_MAX_SEARCHED = 64  # the most values that `is_in_range` looks at before it gives up


@dataclass(frozen=True)
class Check(Elementwise):
    """Returns its first operand. The call is in error wherever the second, a boolean, is false.

    `problem` is a sentence with one `{}` for the offending element. A check counts only if its code runs, so
    it never leaves its loop or branch. `numerics.discharge_checks` turns a graph's checks into an output.
    """

    problem: str

    def infer(self, *operands: TensorType) -> TensorType:
        x, ok = operands
        check_kind("a condition", ok, "b")
        check_shape("the condition of a check", ok, x.shape)
        return x

    def fold(self, *operands: Array) -> Array | None:
        x, ok = operands
        return x if ok.all() else None

    def message(self, element: object) -> str:
        return self.problem.replace("{}", str(element))


def check(x: Value, ok: Value, problem: str) -> Value:
    """`x`, with a Check that `ok` holds for each element. If it is known not to, this raises ShapeError.

    A known `x` is returned as it is, so that it goes on folding. If `ok` then depends on a symbolic size,
    the expansion on concrete sizes decides it.
    """
    op = Check(problem)
    op.infer(x.type, ok.type)
    if ok.data is not None and not ok.data.all():
        raise ShapeError(op.message("a value" if x.data is None else x.data[~ok.data].flat[0]))
    return x if x.data is not None or ok.data is not None else apply(op, x, ok)


def check_range(x: Value, start: Size, stop: Size, problem: str) -> Value:
    """Returns the integer tensor `x`, with a check that `start` ≤ x < `stop`. See `check`.

    On bounded sizes, the check of a known `x` is a guard.
    """
    check_kind("indexing", x.type, "i")
    if x.data is not None:
        for end in _extremes(x):
            if exceeds(start, end) or exceeds(end, stop - 1):
                raise ShapeError(Check(problem).message(end))
        return x
    if is_in_range(x, start, stop):
        return x
    wide = x if x.dtype.itemsize >= 4 else convert(x, INT32)
    can_be_less = is_signed(wide.dtype) or not at_most(start, 0)
    return check(x, (wide >= start) & (wide < stop) if can_be_less else wide < stop, problem)


def check_index(index: Value, size: Size, name: str = "index") -> Value:
    """Returns `index`, with a check that 0 ≤ index < `size`. It may not count from the end."""
    return check_range(index, 0, size, f"{name} {{}} is out of range for an axis of size {size}")


def is_in_range(x: Value, start: Size, stop: Size) -> bool:
    """True if `start` ≤ x < `stop` follows from the sizes that `x` is made from, which may be symbolic."""
    pending: list[tuple[Value, Size]] = [(x, 0)]  # values to examine, each with the offset added to it
    for _ in range(_MAX_SEARCHED):
        if not pending:
            return True
        y, offset = pending.pop()
        lows: list[Size] = []
        highs: list[Size] = []
        match y:
            case _ if y.data is not None:
                lows = highs = _extremes(y)
            case Value(Iota(size)):
                lows, highs = [0], [size - 1]
            case Value(ArgReduce(axis=axis), (source,)):
                lows, highs = [0], [source.shape[axis] - 1]
            case Value(TopK(), (source,)) if y is y.node.outputs[1]:
                lows, highs = [0], [source.shape[-1] - 1]
            case Value(Slice() as cut, (Value(Concat(axis), parts),)):
                pending += [(part, offset) for part in _parts_in(cut, axis, parts)]
            case Value(Reshape() | Broadcast() | Transpose() | Slice() | Reverse() | Concat(), sources):
                pending += [(source, offset) for source in sources]
            case Value(Convert(), (source,)) if {y.dtype, source.dtype} == {INT32, INT64}:
                pending.append((source, offset))
            case Value(Binary("add"), (source, Value(Broadcast(), (term,)))) if len(_extremes(term)) == 1:
                pending.append((source, offset + _extremes(term)[0]))
            case _:
                return False
        margins = [*(low + offset - start for low in lows), *(stop - 1 - offset - high for high in highs)]
        if not all(at_most(0, margin) for margin in margins):
            return False
    return False


def _extremes(x: Value) -> list[Size]:
    """The known elements of an integer tensor that may be its least or greatest."""
    if x.data is None or not x.data.size:
        return []
    if holds_dims(x):
        return list(dict.fromkeys(n if isinstance(n, Dim) else int(n) for n in x.data.flat))
    return sorted({int(x.data.min()), int(x.data.max())})


def _parts_in(cut: Slice, axis: int, parts: tuple[Value, ...]) -> list[Value]:
    """The parts of a Concat along `axis` from which a slice may take elements."""
    first = cut.starts[axis]
    end = first + cut.sizes[axis] * cut.steps[axis]
    starts = accumulate((x.shape[axis] for x in parts), initial=0)
    pairs = zip(parts, starts, strict=False)
    return [x for x, at in pairs if not (at_most(end, at) or at_most(at + x.shape[axis], first))]


def holds_check(node: Node) -> bool:
    """True if the node is a Check, or has one in a body at any depth."""
    if isinstance(node.op, Check):
        return True
    return bool(node.op.body_names) and any(Check in body.kinds for body in node.op.bodies.values())
