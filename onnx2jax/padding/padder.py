"""The padding pass: it walks the symbolic graph and calls each op's rule. `Padder` has the rules' tools."""

from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce, singledispatch
from typing import NamedTuple, TypeAlias

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Shape, Size, TensorType, Undecided, Value, dtypes
from onnx2jax.core.dim import interpret
from onnx2jax.core.dtypes import BOOL, INT64
from onnx2jax.core.graph import origin
from onnx2jax.padding.bounds import Bounds
from onnx2jax.padding.symbols import symbols_in

Results: TypeAlias = Value | Sequence[Value]


class Part(NamedTuple):
    """A stored tensor, and the shape of its real part."""

    data: Value
    shape: Shape


class _Unbound(Undecided):
    """Raised when a value is needed outside the loop that it belongs to."""


@singledispatch
def rule(op: Op, p: "Padder", node: Node, *operands: Part) -> Results:
    """Builds the stored results of `node` from its padded operands. Each core op registers its own rule.

    The caller then crops or extends the results to their bounds.
    """
    raise Undecided(f"{type(op).__name__} has no form for a size that changes")


def fitted(x: Value, shape: Sequence[Size]) -> Value:
    """Brings `x` to `shape`, by cropping the end of each axis or extending it with zeros."""
    if (kept := tuple(map(core.min_size, x.shape, shape))) != x.shape:
        x = core.apply(core.Slice((0,) * x.rank, kept, (1,) * x.rank), x)
    return core.pad(x, [(0, want - have) for have, want in zip(kept, shape, strict=True)])


def fitted_axis(x: Value, axis: int, size: Size) -> Value:
    return fitted(x, core.replaced(x.shape, axis, size))


@dataclass(frozen=True)
class Padder:
    """The state of the padding pass in one graph or body.

    A padded position gets a gradient of 0, and 0 times an infinite derivative is NaN. So with
    `for_gradients`, each op that can mix positions has the padding of its operands and results zeroed, which
    drops those NaNs.
    """

    bounds: Bounds
    for_gradients: bool
    values: ChainMap[Value, Value]  # the stored tensor for each symbolic one
    memo: ChainMap[Hashable, Value] = field(default_factory=ChainMap)  # sizes, masks and filled tensors
    active: Value | None = None  # False in the steps of a loop that lie in its padding
    checks: list[Value] | None = None  # more conditions for a valid result; None in a body

    def inside(self, given: Mapping[Value, Value], active: Value | None = None) -> "Padder":
        """A Padder for a body, with the stored values `given`. What it builds does not leak out."""
        if self.active is not None:
            active = self.active if active is None else active & self.active
        values, memo = self.values.new_child(dict(given)), self.memo.new_child()
        return replace(self, values=values, memo=memo, active=active, checks=None)

    def run(self, nodes: Iterable[Node]) -> None:
        """Pads the nodes in order, and skips those that need a value from inside a loop.

        A node that uses a size from inside a loop seems to lie outside the loop. It is padded with the body.
        """
        for node in nodes:
            if node.outputs[0] not in self.values.maps[0]:
                with suppress(_Unbound):
                    self._visit(node)

    def part(self, x: Value) -> Part:
        if x not in self.values:
            self.run(core.ancestors([x], self.values))
        if x not in self.values:
            raise _Unbound(f'node "{x.node.origin}": a size changes from one trip of a loop to the next')
        return Part(self.values[x], x.shape)

    def _visit(self, node: Node) -> None:
        op, own = node.op, _own_operands(node)
        if isinstance(op, core.Parameter) or not all(x in self.values for x in own):
            raise _Unbound
        if core.runs_on_host(node):
            raise Undecided(f'node "{node.origin}" works on strings, maps or images, which cannot be padded')
        parts, token = [Part(self.values[x], x.shape) for x in own], origin.set(node.origin)
        mixes = self.for_gradients and not isinstance(op, core.Elementwise | core.Transpose | core.Barrier)
        try:
            results = self._apply(node, [self.cleaned(x) for x in parts] if mixes else parts)
            for y, result in zip(
                node.outputs, [results] if isinstance(results, Value) else results, strict=True
            ):
                stored = Part(self.fit(result, y.shape), y.shape)
                self.values[y] = (self.cleaned(stored) if mixes else stored).data
                if not self.for_gradients and self._keeps_zeros(op, parts, stored):
                    self.memo["zeroed", stored] = stored.data
        except Undecided as error:
            raise (
                error if str(error).startswith("node") else type(error)(f'node "{node.origin}": {error}')
            ) from None
        finally:
            origin.reset(token)

    def _apply(self, node: Node, parts: Sequence[Part]) -> Results:
        op, operands = node.op, [x.data for x in parts]
        if symbols_in(node) or core.holds_check(node) or (op.bodies and not isinstance(op, core.Composite)):
            return rule(op, self, node, *parts)
        return core.apply_many(op, *operands) if operands else node.outputs

    def _keeps_zeros(self, op: Op, parts: Sequence[Part], result: Part) -> bool:
        """True if the result's padding is known to be zero, as it all comes from operands' zero padding."""

        def varying(x: Part) -> Counter[Size]:
            return Counter(filter(self.bounds.varies, x.shape))

        if not any(("zeroed", x) in self.memo for x in parts):
            return False
        if isinstance(op, core.Concat):
            return all(("zeroed", x) in self.memo or not varying(x) for x in parts)
        if not isinstance(op, core.Transpose | core.Reshape | core.Broadcast | core.Convert):
            return False
        steps = core.ancestors([result.data], [parts[0].data])
        return varying(result) == varying(parts[0]) and all(len(step.inputs) == 1 for step in steps)

    def fit(self, x: Value, shape: Shape) -> Value:
        return fitted(x, self.bounds.stored(shape))

    def size(self, size: Size) -> Value:
        """The real value of `size` at run time, as an int64 scalar."""
        if not self.bounds.varies(size):
            return core.constant(self.bounds.range(size)[0], INT64)
        if size not in self.memo:
            self.memo[size] = interpret(size, lambda n: core.constant(n, INT64), self._symbol, _ON_VALUES)
        return self.memo[size]

    def _symbol(self, name: str, low: float) -> Value:
        """The run-time value of a symbol, clipped to its bound so that even an invalid call runs safely."""
        if name not in self.memo:
            value, bound = self.bounds.definitions[name].value, self.bounds.of(name)
            if value is None:
                return core.constant(bound, INT64)
            self.memo[name] = core.clip(core.convert(self.part(value).data, INT64), 0, bound)
        return self.memo[name]

    def mask(self, x: Part, axes: Iterable[int] | None = None) -> Value | None:
        """A boolean tensor, true where `x` is real on `axes` or on all. None if those have no padding."""
        rank, stored = len(x.shape), x.data.shape
        padded = [
            i for i in (range(rank) if axes is None else axes) if not self.bounds.same(x.shape[i], stored[i])
        ]
        masks = [core.along(core.iota(stored[i]) < self.size(x.shape[i]), i, rank) for i in padded]
        return reduce(Value.__and__, masks) if masks else None

    def filled(self, x: Part, axes: Iterable[int] | None, fill: Value | float = 0) -> Value:
        """The stored tensor of `x`, with `fill` in the padding of `axes`. None means all axes."""
        is_zero = not isinstance(fill, Value) and fill == 0
        if (is_zero and ("zeroed", x) in self.memo) or (mask := self.mask(x, axes)) is None:
            return x.data
        y = core.where(mask, x.data, fill)
        if is_zero and axes is None:
            self.memo["zeroed", Part(y, x.shape)] = y
        return y

    def cleaned(self, x: Part) -> Part:
        """`x` with zeros in its padding, if a gradient can reach it.

        That includes narrow integers, which can be the codes of a quantized tensor.
        """
        if x.data.dtype in (BOOL, INT64) or (not x.data.inputs and not x.data.node.varies):
            return x
        return Part(self.filled(x, None), x.shape)

    def shifted(self, x: Value, axis: int, offset: Size, length: int, fill: Value | float = 0) -> Value:
        """Takes `length` elements along `axis` from `offset` on, with `fill` beyond the stored ends."""
        low, high = self.bounds.range(offset)
        start = self.size(offset) if low < high else None
        return window(x, axis, start, (low, high), length, fill)


def window(
    x: Value, axis: int, start: Value | None, reach: tuple[int, int], length: int, fill: Value | float = 0
) -> Value:
    """Takes `length` elements along `axis` from `start` on, with `fill` beyond the ends of `x`.

    `reach` is the least and the greatest value of `start`. If the two are equal, `start` may be None.
    """
    low, high = max(reach[0], -length), min(reach[1], int(x.shape[axis]))
    low, high = min(low, high), max(low, high)
    before = max(-low, 0)
    x = core.pad_axis(x, axis, before, max(high + length - int(x.shape[axis]), 0), fill)
    if start is None:
        return core.narrow(x, axis, before + min(max(reach[0], low), high), length)
    return core.dynamic_slice(x, axis, start + before, length)


def _floor_divide(a: Value, b: Value) -> Value:
    b = core.where(core.equal(b, 0), 1, b)
    rest = core.binary("rem", a, b)
    return a / b - core.convert(core.not_equal(rest, 0) & core.not_equal(rest < 0, b < 0), a.dtype)


_ON_VALUES: Mapping[str, Callable[[Value, Value], Value]] = {
    "//": _floor_divide,
    "min": core.minimum,
    "max": core.maximum,
    "broadcast": lambda a, b: core.where(core.equal(a, 1), b, a),
}


def _own_operands(node: Node) -> Sequence[Value]:
    """The node's operands without the outer values that its bodies use, which a body looks up by itself."""
    match node.op:
        case core.Scan(carries=carries, scanned=scanned):
            return node.inputs[: carries + scanned]
        case core.While() | core.Grad():
            return node.inputs[: len(node.outputs)]
        case core.Cond():
            return node.inputs[:1]
    return node.inputs


def pad_graph(
    graph: Graph,
    symbols: Sequence[str],
    claims: Sequence[Value],
    bounds: Bounds,
    *,
    for_gradients: bool = False,
    zero_outputs: bool = False,
    buffers: Mapping[Value, Shape] | None = None,
) -> Graph:
    """Builds the static graph. It has one more input, the real values of `symbols`, and one more output.

    That output says whether the result is valid, for which those values must be within their bounds, and all
    the boolean scalars in `claims` must hold.

    An input among the `buffers` is stored at that shape, which may leave room beyond its bound, and has zeros
    in its padding. A Concat appends to it in place.
    """
    buffers = buffers or {}
    inputs = [
        core.parameter(TensorType(x.dtype, buffers.get(x, bounds.stored(x.shape)))) for x in graph.inputs
    ]
    sizes, checks = core.parameter(TensorType(dtypes.INT32, (len(symbols),))), list[Value]()
    stored = {x: fitted(y, bounds.stored(x.shape)) for x, y in zip(graph.inputs, inputs, strict=True)}
    p = Padder(bounds, for_gradients, ChainMap(stored), checks=checks)
    for i, name in enumerate(symbols):
        p.memo[name] = core.convert(clipped := core.clip(sizes[i], 0, bounds.of(name)), INT64)
        checks.append(core.equal(clipped, sizes[i]))
    if for_gradients:
        p.values.update({x: p.cleaned(p.part(x)).data for x in graph.inputs})
    for x, buffer in zip(graph.inputs, inputs, strict=True):
        if x in buffers and not for_gradients:
            p.memo["zeroed", p.part(x)], p.memo["buffer", stored[x]] = stored[x], buffer
    p.run(core.ancestors([*graph.outputs, *claims], p.values))
    outputs = [p.filled(p.part(y), None) if zero_outputs else p.part(y).data for y in graph.outputs]
    holds = [p.part(claim).data for claim in claims]
    holds = [x for x in (*holds, *checks) if x.data is None or not x.data]
    valid = core.reduce_min(core.stack(holds)) if holds else core.constant(True)
    return Graph((*inputs, sizes), (*outputs, valid))
