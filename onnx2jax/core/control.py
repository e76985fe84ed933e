"""Branches and loops.

A body is a Graph whose inputs are its own parameters and then the outer values it uses, which are
the node's last operands. Tracing leaves outside the body whatever need not be inside: work that is
the same in every iteration, and work on weights alone, unless that could spoil their gradient. A run-time
check stays inside, since it must count only if the body runs.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnx2jax.core.checks import check_shape
from onnx2jax.core.composites import Composite
from onnx2jax.core.dim import Size
from onnx2jax.core.dtypes import BOOL
from onnx2jax.core.elementwise import Binary, IntegerPow, Unary
from onnx2jax.core.errors import ShapeError, Undecided
from onnx2jax.core.escape import Custom, runs_on_host
from onnx2jax.core.graph import (
    MAX_FOLDED_SIZE,
    Constant,
    Graph,
    Node,
    Op,
    TensorType,
    Value,
    Weight,
    ancestors,
    apply_many,
    next_serial,
)
from onnx2jax.core.layout import Broadcast, reshape
from onnx2jax.core.linear import Det
from onnx2jax.core.runtime_checks import holds_check
from onnx2jax.core.sources import Iota, parameter

Body: TypeAlias = Callable[..., Sequence[Value]]

# Functions whose derivative is infinite or NaN at some finite argument.
_SINGULAR = {
    "sqrt", "rsqrt", "log", "log1p", "exp", "expm1", "sinh", "cosh", "asin", "acos", "acosh", "atanh",
    "pow", "rem",
}  # fmt: skip


def _check_carries(before: Sequence[TensorType], after: Sequence[Value]) -> None:
    for old, new in zip(before, after, strict=True):
        if old.dtype != new.dtype:
            raise ShapeError(f"a loop's state changes from {old} to {new}")
        check_shape("a loop's next state", new, old.shape)


@dataclass(frozen=True)
class Cond(Op):
    """Runs one of two branches. The operands are a boolean scalar, then the inputs of both branches."""

    if_true: Graph
    if_false: Graph
    body_names = ("if_true", "if_false")

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        first, second = (tuple(y.type for y in branch.outputs) for branch in (self.if_true, self.if_false))
        if first != second or operands[0] != TensorType(BOOL, ()):
            raise ShapeError(f"cannot choose between {list(first)} and {list(second)} by {operands[0]}")
        return first


@dataclass(frozen=True)
class While(Op):
    """Repeats `body` on the state while the state's first element, a boolean scalar, is true."""

    body: Graph
    body_names = ("body",)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        state = operands[: len(self.body.outputs)]
        _check_carries(state, self.body.outputs)
        return state


@dataclass(frozen=True)
class Scan(Op):
    """A loop of `length` steps, each of which takes a slice of some tensors and updates a state.

    The operands are `carries` states, `scanned` tensors to slice along axis 0, then outer values. The body
    returns the next states, then slices that are stacked along a new axis 0.
    """

    body: Graph
    length: Size
    carries: int
    scanned: int
    reverse: bool = False
    recompute: bool = False  # whether reverse mode redoes each step rather than store its values
    body_names = ("body",)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        state = operands[: self.carries]
        _check_carries(state, self.body.outputs[: self.carries])
        for x in operands[self.carries : self.carries + self.scanned]:
            check_shape("a scanned tensor", x, (self.length, *x.shape[1:]))
        stacked = (TensorType(y.dtype, (self.length, *y.shape)) for y in self.body.outputs[self.carries :])
        return (*state, *stacked)


@dataclass(frozen=True)
class Grad(Op):
    """The gradient of the sum of the body's one output, with respect to its first `count` inputs."""

    body: Graph
    count: int
    body_names = ("body",)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return operands[: self.count]


@dataclass(frozen=True)
class Remat:
    """What a checkpoint keeps all the same: the values that one of `jax.checkpoint_policies` picks."""

    policy: Callable[..., bool] | None = None


@dataclass(frozen=True)
class Region(Op):
    """Computes its body, and differs from it only in what derivatives keep. Regions are made last of all."""

    body: Graph
    body_names = ("body",)

    def infer(self, *operands: TensorType) -> tuple[TensorType, ...]:
        return tuple(y.type for y in self.body.outputs)


@dataclass(frozen=True)
class Checkpoint(Region):
    """A region that the backward pass computes again."""

    remat: Remat
    is_fenced: bool  # whether XLA must be kept from merging the two passes, as it cannot in a loop


@dataclass(frozen=True)
class HalfResiduals(Region):
    """A region that keeps its large values for the backward pass in 16 bits."""


def _is_free_to_repeat(node: Node) -> bool:
    if isinstance(node.op, Constant):
        return node.op.value.size <= MAX_FOLDED_SIZE
    return isinstance(node.op, Broadcast | Iota)


def _captures(outputs: Sequence[Value], is_inside: Callable[[Node], bool]) -> tuple[Value, ...]:
    captures: dict[Value, None] = {}
    seen: set[Node] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if runs_on_host(value.node) and (is_inside(value.node) or value.dtype.kind == "O"):
            raise Undecided("strings and maps cannot be inside a compiled loop or branch")
        if not (is_inside(value.node) or _is_free_to_repeat(value.node)):
            captures[value] = None
        elif value.node not in seen:
            seen.add(value.node)
            pending.extend(value.node.inputs)
    return tuple(captures)


def close_body(parameters: Sequence[Value], outputs: Sequence[Value]) -> Graph:
    """Builds a body from the nodes that depend on `parameters`, or on a check that was made after them.

    The outer values that those nodes use become further inputs, after the parameters.
    """
    inside = {x.node for x in parameters}
    start = min((node.serial for node in inside), default=next_serial())
    for node in ancestors(outputs, among=lambda node: node.serial > start):
        if any(x.node in inside for x in node.inputs) or holds_check(node):
            inside.add(node)
    return Graph((*parameters, *_captures(outputs, inside.__contains__)), tuple(outputs))


def is_singular(node: Node) -> bool:
    """True if the node's derivative may be infinite or NaN at finite operands."""
    match node.op:
        case Unary(name) | Binary(name):
            return name in _SINGULAR or name == "div"
    return isinstance(node.op, IntegerPow | Det | Custom | Cond | Scan | Grad | Composite)


def _may_spoil_gradient(node: Node) -> bool:
    """True if the node is a function of a param whose derivative may be infinite or NaN.

    Such a node must stay in its branch. Outside a branch that is not taken it would get a gradient of 0, and
    0 times infinity is NaN.
    """
    operands = node.inputs[node.op == Binary("div") :] if is_singular(node) else ()
    return any(isinstance(source.op, Weight) and source.op.is_param for source in ancestors(operands))


def join_branches(
    predicate: Value,
    if_true: Sequence[Value],
    if_false: Sequence[Value],
    start: int,
    reused: Container[Node] = (),
) -> tuple[Value, ...]:
    """Builds a Cond from the results of two branches that are traced already.

    Only nodes made since the serial number `start`, and the older nodes in `reused`, can go inside it.
    """
    outputs, inside = [*if_true, *if_false], set[Node]()
    for node in ancestors(outputs, among=lambda node: node.serial > start or node in reused):
        depends = any(x.node.varies or x.node in inside for x in node.inputs)
        if depends or holds_check(node) or _may_spoil_gradient(node):
            inside.add(node)
    captures = _captures(outputs, inside.__contains__)
    op = Cond(Graph(captures, tuple(if_true)), Graph(captures, tuple(if_false)))
    return apply_many(op, reshape(predicate, ()), *captures)


def cond(predicate: Value, if_true: Body, if_false: Body, reused: Container[Node] = ()) -> tuple[Value, ...]:
    start = next_serial()
    return join_branches(predicate, if_true(), if_false(), start, reused)


def while_loop(body: Body, state: Sequence[Value]) -> tuple[Value, ...]:
    """Builds a While. `body(*state)` returns the next state."""
    parameters = [parameter(x.type) for x in state]
    graph = close_body(parameters, body(*parameters))
    return apply_many(While(graph), *state, *graph.inputs[len(parameters) :])


def scan(
    body: Body,
    state: Sequence[Value],
    xs: Sequence[Value],
    length: Size,
    reverse: bool = False,
    recompute: bool = False,
) -> tuple[Value, ...]:
    """Builds a Scan. `body(*state, *slices)` returns `[*next_state, *output_slices]`."""
    parameters = [parameter(x.type) for x in state] + [
        parameter(TensorType(x.dtype, x.shape[1:])) for x in xs
    ]
    graph = close_body(parameters, body(*parameters))
    op = Scan(graph, length, len(state), len(xs), reverse, recompute)
    return apply_many(op, *state, *xs, *graph.inputs[len(parameters) :])


def grad(function: Body, xs: Sequence[Value]) -> tuple[Value, ...]:
    """The gradient of the sum of the one result of `function`, with respect to each of `xs`."""
    parameters = [parameter(x.type) for x in xs]
    graph = close_body(parameters, function(*parameters))
    return apply_many(Grad(graph, len(xs)), *xs, *graph.inputs[len(parameters) :])
