"""Computes 64-bit integers in 32 bits wherever that provably gives the same results.

Beside each 64-bit value, the pass builds up to two 32-bit forms, and the outputs reach only what they need:

- its low 32 bits, which sums, products and bitwise ops can compute from the low bits of their operands;
- its value clamped to 32 bits, which minima and maxima can compute from clamped operands. That is enough
  for an index, and for a comparison with a small number, so a "no limit" sentinel needs no 64 bits.

If the value's range fits in 32 bits, either form is exact and serves for both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Size, TensorType, Value, dtypes
from onnx2jax.core.dtypes import BOOL, INT32
from onnx2jax.core.intervals import Interval, size_range, whole_range
from onnx2jax.numerics.kinds import MOVES
from onnx2jax.numerics.ranges import NARROW, Ranges, find_ranges

_WRAPPING = {"add", "sub", "mul", "neg", "not", "and", "or", "xor", "sum", "prod", "set", "stop_gradient"}
_MONOTONE = {"min", "max", "sign", "set", "stop_gradient"}
_NAMED = core.Unary | core.Binary | core.Reduce | core.Cumulative | core.ReduceWindow


def narrow_integers(graph: Graph, *, narrow_weights: bool) -> Graph:
    """Computes in 32 bits each 64-bit integer that is proved to fit. Inputs and outputs keep their types.

    With `narrow_weights`, every 64-bit integer weight is read as a 32-bit weight of the same name.
    """
    if not _has_wide_values(graph):
        return graph
    ranges = find_ranges(graph, narrow_weights=narrow_weights)
    forms = _Forms()
    for x in graph.inputs:
        if _fits(x, ranges):
            forms.low[x] = forms.clamped[x] = core.convert(x, NARROW[x.dtype])
    return Graph(graph.inputs, tuple(forms.run(ranges, graph.inputs)))


def _has_wide_values(graph: Graph) -> bool:
    made = (y for node in graph.all_nodes() for y in node.outputs)
    return any(x.dtype in NARROW for x in chain(graph.inputs, made))


def _fits(x: Value, ranges: Ranges) -> bool:
    """True for a 64-bit integer whose range fits in 32 bits."""
    return x.dtype in NARROW and ranges[x] <= whole_range(NARROW[x.dtype])


def _name(op: Op) -> str:
    """What an op does with the elements of its operands: "set" if it only moves them."""
    if isinstance(op, MOVES):
        return "set"
    if isinstance(op, core.IntegerPow):
        return "prod"
    return op.mode if isinstance(op, core.Scatter) else op.name if isinstance(op, _NAMED) else ""


def _indexed_sizes(node: Node) -> Mapping[int, Size]:
    """For each operand that is an index, by its position, the size of the axis that it indexes."""
    match node.op:
        case core.Gather(axis) | core.DynamicSlice(axis):
            first = 1
        case core.Scatter(axis) | core.DynamicUpdate(axis):
            first = 2
        case _:
            return {}
    return dict(zip(range(first, len(node.inputs)), node.inputs[0].shape[axis:], strict=False))


@dataclass
class _Forms:
    """The 32-bit forms that exist for the 64-bit values of the new graph."""

    low: dict[Value, Value] = field(default_factory=dict)
    clamped: dict[Value, Value] = field(default_factory=dict)

    def run(self, ranges: Ranges, inputs: Sequence[Value]) -> list[Value]:
        return core.replay(ranges.graph, inputs, lambda _: lambda node, xs: self._visit(node, xs, ranges))

    def _widened(self, exact: Value, like: Value) -> Value:
        """Converts `exact` to the type of `like`. If that widens it, `exact` is recorded as both forms."""
        if exact.dtype == like.dtype:
            return exact
        wide = core.convert(exact, like.dtype)
        self.low[wide] = self.clamped[wide] = exact
        return wide

    def _all_widened(self, values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        return list(map(self._widened, values, like))

    def _visit(self, node: Node, operands: Sequence[Value], ranges: Ranges) -> Sequence[Value]:
        if node in ranges.bodies:
            return self._with_bodies(node, operands, ranges)
        if not any(x.dtype in NARROW for x in (*node.inputs, *node.outputs)):
            return core.rebuild(node, operands, core.keep_all)
        indices = _indexed_sizes(node)
        operands = [self._index(x, indices[i]) if i in indices else x for i, x in enumerate(operands)]
        exact = self._exactly(node, operands, ranges)
        if exact is not None:
            return self._all_widened(exact, node.outputs)
        results = core.rebuild(node, operands, core.keep_all)
        low, clamped = self._partly(node, operands)
        if clamped is None and not _fits(node.outputs[0], ranges):
            clamped = self._saturating_sum(node, operands, ranges)
        for old, y in zip(node.outputs, results, strict=True):
            if _fits(old, ranges):
                if (either := clamped if low is None else low) is not None:
                    return [self._widened(either, y)]
                self.low[y] = self.clamped[y] = core.convert(y, NARROW[y.dtype])
            else:
                for table, form in ((self.low, low), (self.clamped, clamped)):
                    if form is not None:
                        table[y] = form
        return results

    def _index(self, x: Value, size: Size) -> Value:
        """Converts a 64-bit index to an int32 that is out of range wherever `x` is, if the axis allows it."""
        limits = whole_range(INT32)
        if x.dtype not in NARROW or size_range(size).high > limits.high:
            return x
        x = self.clamped.get(x, x)
        if x.dtype != INT32:
            x = core.clip(x, -1 if dtypes.is_signed(x.dtype) else 0, limits.high)
        return core.convert(x, INT32)

    def _exactly(self, node: Node, operands: Sequence[Value], ranges: Ranges) -> Sequence[Value] | None:
        """Computes an op's exact results in 32 bits, or returns None if it cannot.

        It serves the ops that `_partly` cannot compute from the low bits or from clamped operands.
        """
        op, y = node.op, node.outputs[0]
        all_fit = all(_fits(x, ranges) for x in node.inputs if x.dtype in NARROW)
        narrowed = [self.low[x] if all_fit and x in self.low else x for x in operands]
        match op:
            case core.Weight(type=TensorType(dtype, shape)) if ranges.narrow_weights:
                return [core.apply(replace(op, type=TensorType(NARROW[dtype], shape)))]
            case core.Constant(value, dtype) if _fits(y, ranges):
                return [core.constant(value, NARROW[dtype])]
            case core.Iota(size, dtype) if _fits(y, ranges):
                return [core.iota(size, NARROW[dtype])]
            case core.ArgReduce() | core.TopK() if _fits(node.outputs[-1], ranges):
                return core.apply_many(replace(op, dtype=INT32), *narrowed)
            case core.Compare():
                return self._compared(node, operands, ranges)
            case core.FoldIn():
                return [core.apply(op, *(self.low.get(x, x) for x in operands))]
            case core.Convert(dtype) if dtype not in NARROW:
                table = self.clamped if dtype == BOOL else self.low if dtype.kind in "iu" else {}
                return [core.convert(table.get(operands[0], narrowed[0]), dtype)]
            case core.Binary("shift_left" | "shift_right") if not ranges[node.inputs[1]] <= Interval(0, 31):
                return None
            case core.Sort() | core.Unary("abs") | core.Binary("div" | "rem" | "shift_left" | "shift_right"):
                if all_fit and all(_fits(x, ranges) for x in node.outputs if x.dtype in NARROW):
                    return core.apply_many(op, *narrowed)
        return None

    def _compared(self, node: Node, operands: Sequence[Value], ranges: Ranges) -> list[Value] | None:
        """Computes a comparison of 64-bit integers from their ranges or clamped forms, or returns None.

        Clamping changes no comparison with a number that is strictly between the 32-bit limits.
        """
        (y,), limits = node.outputs, whole_range(NARROW[operands[0].dtype])
        if ranges[y].low == ranges[y].high:
            return [core.full(y.shape, ranges[y].low, BOOL)]
        inside = Interval(limits.low + (limits.low < 0), limits.high - 1)
        a, b = (ranges[x] for x in node.inputs)
        if all(x in self.clamped for x in operands) and (a <= inside or b <= inside or a | b <= limits):
            return [core.apply(node.op, *(self.clamped[x] for x in operands))]
        return None

    def _partly(self, node: Node, operands: Sequence[Value]) -> tuple[Value | None, Value | None]:
        """The low bits and the clamped form of an op's one result, each if it can be had in 32 bits."""
        op, y = node.op, node.outputs[0]
        if y.dtype not in NARROW:
            return None, None
        narrow = NARROW[y.dtype]
        if isinstance(op, core.Constant) and y.data is not None and not core.holds_dims(y):
            limits = whole_range(narrow)
            return core.constant(y.data, narrow), core.constant(
                np.clip(y.data, limits.low, limits.high), narrow
            )
        if isinstance(op, core.Convert):
            x = self.low.get(operands[0], operands[0])
            if x.dtype in dtypes.STANDARD_FLOATS:  # that conversion saturates
                return None, core.convert(x, narrow)
            return (None if x.dtype in NARROW or dtypes.is_float(x.dtype) else core.convert(x, narrow)), None
        data = [i for i, x in enumerate(operands) if x.dtype in NARROW and i not in _indexed_sizes(node)]

        def form(table: Mapping[Value, Value], names: set[str]) -> Value | None:
            if _name(op) not in names or not all(operands[i] in table for i in data):
                return None
            return core.apply(op, *(table[x] if i in data else x for i, x in enumerate(operands)))

        return form(self.low, _WRAPPING), form(self.clamped, _MONOTONE)

    def _saturating_sum(self, node: Node, operands: Sequence[Value], ranges: Ranges) -> Value | None:
        """The clamped form of a sum or a difference of two numbers that fit, such as a position plus 1."""
        op, limits = node.op, whole_range(INT32)
        if not (
            isinstance(op, core.Binary) and op.name in ("add", "sub") and operands[0].dtype == dtypes.INT64
        ):
            return None
        if not all(_fits(x, ranges) for x in node.inputs):
            return None
        a, b = (self.low[x] for x in operands)
        down, up = core.minimum(b, 0), core.maximum(b, 0)
        if op.name == "add":
            return core.clip(a, limits.low - down, limits.high - up) + b
        return core.clip(a, limits.low + up, limits.high + down) - b

    def _with_bodies(self, node: Node, operands: Sequence[Value], ranges: Ranges) -> Sequence[Value]:
        """Rebuilds an op that has bodies.

        A state, a slice or a result enters and leaves a body in 32 bits if its range fits.
        """
        op, bodies = node.op, ranges.bodies[node]

        def narrowed(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
            return [self.low[x] if _fits(y, ranges) else x for x, y in zip(values, like, strict=True)]

        def run(body: Ranges, own: Sequence[Value]) -> list[Value]:
            outer = operands[len(operands) - len(body.graph.inputs) + len(own) :]
            inputs = self._all_widened(own, node.inputs)
            for old, x in zip(body.graph.inputs, inputs, strict=False):
                if _fits(old, body) and x not in self.low:  # a state that outgrows 32 bits only at the end
                    self.low[x] = self.clamped[x] = core.convert(x, NARROW[x.dtype])
            outputs = self.run(body, [*inputs, *outer])
            return outputs if isinstance(op, core.Grad) else narrowed(outputs, node.outputs)

        def trip(*own: Value) -> list[Value]:
            return run(bodies[0], own)

        match op:
            case core.Cond(if_true, if_false):
                unchanged = {*if_true.nodes, *if_false.nodes}
                results = core.cond(operands[0], trip, lambda: run(bodies[1], ()), unchanged)
            case core.While():
                results = core.while_loop(trip, narrowed(operands[: len(node.outputs)], node.outputs))
            case core.Scan(_, length, carries, scanned, reverse, recompute):
                state = narrowed(operands[:carries], node.outputs[:carries])
                xs = narrowed(operands[carries : carries + scanned], node.inputs[carries : carries + scanned])
                results = core.scan(trip, state, xs, length, reverse, recompute)
            case core.Grad(_, count):
                results = core.grad(trip, operands[:count])
            case _ if _has_wide_values(bodies[0].graph):
                return self.run(bodies[0], operands)
            case _:
                return core.rebuild(node, operands, core.keep_all)
        return self._all_widened(results, node.outputs)
