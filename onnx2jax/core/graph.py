"""The core graph: values, the nodes that make them, and `apply`, which checks and folds as it builds.

There is no builder object. A value points to its node and a node to its operands, so a graph is
whatever its outputs reach, and unused work costs nothing.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from types import EllipsisType
from typing import ClassVar, NoReturn, TypeAlias

import numpy as np

from onnx2jax import core
from onnx2jax.core.dim import Dim, Shape, Size, is_static, product, static
from onnx2jax.core.dtypes import FLOAT32, HALF_FLOATS, STRING, Array, DType, dtype_name, is_float
from onnx2jax.core.text import plain

MAX_FOLDED_SIZE = 1024
MAX_PRECOMPUTED_SIZE = 2**18

# The name of the ONNX node being expanded. New nodes remember it, for errors and profiles.
origin: ContextVar[str] = ContextVar("origin", default="")
# A callback that gets the op of each new node, so that an expansion can limit its work.
meter: ContextVar[Callable[[Op], None] | None] = ContextVar("meter", default=None)
next_serial: Callable[[], int] = itertools.count().__next__
_type_of, _varies, _serial = attrgetter("type"), attrgetter("node.varies"), attrgetter("serial")


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{dtype_name(self.dtype)}[{', '.join(map(str, self.shape))}]"


class Op:
    """A core op: a frozen dataclass of attributes, with a shape rule."""

    folds_dims: ClassVar[bool] = False  # whether `fold` accepts object arrays that hold Dims
    body_names: ClassVar[tuple[str, ...]] = ()  # the attributes that are graphs

    def infer(self, *operands: TensorType) -> TensorType | tuple[TensorType, ...]:
        raise NotImplementedError

    def fold(self, *operands: Array) -> Array | None:
        """The result in NumPy, or None to leave the work to run time."""
        return None

    @property
    def bodies(self) -> dict[str, Graph]:
        """The graphs among the op's attributes, by attribute name."""
        return {name: getattr(self, name) for name in self.body_names}


class Node:
    """One use of an op. A pattern matches it as `Node(op, inputs)`."""

    __slots__ = ("inputs", "op", "origin", "outputs", "serial", "varies")
    __match_args__ = ("op", "inputs")

    def __init__(self, op: Op, inputs: tuple[Value, ...], types: Iterable[TensorType]) -> None:
        if (charge := meter.get()) is not None:
            charge(op)
        self.op = op
        self.inputs = inputs
        self.outputs = tuple([Value(self, type_) for type_ in types])
        self.origin = origin.get()
        self.serial = next_serial()  # an operand is always older than its user
        # Whether it depends on an input, rather than on weights and constants alone.
        self.varies: bool = any(map(_varies, inputs)) if inputs else isinstance(op, Parameter)


Operand: TypeAlias = "Value | Dim | float"
Index: TypeAlias = "int | slice | EllipsisType | None"


class Value:
    """A tensor in the core graph. Its operators broadcast as NumPy's do, but never promote types.

    `data` holds the elements if they are known; symbolic ones are Dims in an object array.
    `==` is identity: use `core.equal` for elements. A pattern matches it as `Value(op, inputs)`.
    """

    __slots__ = ("data", "dtype", "inputs", "node", "op", "shape", "type")
    __match_args__ = ("op", "inputs")
    __array_ufunc__ = None  # so that NumPy scalars defer to the reflected operators

    def __init__(self, node: Node, type_: TensorType) -> None:
        self.node, self.op, self.inputs = node, node.op, node.inputs
        self.type, self.dtype, self.shape = type_, type_.dtype, type_.shape
        self.data: Array | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return repr(self.type)

    def __bool__(self) -> NoReturn:
        raise TypeError("a core value has no truth value; compare with None, or use core.where")

    def __iter__(self) -> NoReturn:
        raise TypeError("a core value is not iterable; use core.unstack")

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Value:
        return core.subscript(self, index if isinstance(index, tuple) else (index,))

    def __neg__(self) -> Value:
        return core.unary("neg", self)

    def __abs__(self) -> Value:
        return core.unary("abs", self)

    def __invert__(self) -> Value:
        return core.unary("not", self)

    def __add__(self, other: Operand) -> Value:
        return core.binary("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return core.binary("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return core.binary("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return core.binary("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return core.binary("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return core.binary("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        """Divides elementwise. A quotient of integers is truncated toward zero."""
        return core.binary("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return core.binary("div", other, self)

    def __and__(self, other: Operand) -> Value:
        return core.binary("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return core.binary("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return core.binary("xor", self, other)

    def __matmul__(self, other: Value) -> Value:
        return core.matmul(self, other)

    def __lt__(self, other: Operand) -> Value:
        return core.compare("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return core.compare("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return core.compare("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return core.compare("le", other, self)


@dataclass(frozen=True, eq=False)
class Parameter(Op):
    """An input of the model or of a loop body. `limits` bound an integer input, such as a loop counter."""

    type: TensorType
    name: str = field(default="", repr=False)
    limits: tuple[float, float] = field(default=(-np.inf, np.inf), repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True)
class Weight(Op):
    """A tensor of the file that is an argument of the program, so nothing folds through it."""

    name: str
    type: TensorType
    is_param: bool = field(default=True, repr=False)  # False for a buffer, which is not trained

    def infer(self, *operands: TensorType) -> TensorType:
        return self.type


@dataclass(frozen=True, eq=False, repr=False)
class Constant(Op):
    """A tensor that is embedded in the program.

    `value` may be more precise than `dtype`, in case the graph is later computed in a wider type.
    """

    value: Array
    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, self.value.shape)

    @cached_property
    def _text(self) -> str:
        if self.value.size <= 8:
            return f"Constant({self.value.tolist()}, {self.infer()})"
        content = repr(self.value.tolist()).encode() if self.value.dtype == STRING else self.value.tobytes()
        return f"Constant(#{hashlib.blake2b(content, digest_size=16).hexdigest()}, {self.infer()})"

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._text == other._text


def holds_dims(value: Value) -> bool:
    return value.data is not None and value.data.dtype == STRING and value.dtype != STRING


def apply_many(op: Op, *inputs: Value) -> tuple[Value, ...]:
    """Builds a node of `op` and returns its results. A small result of known operands is computed now."""
    types = op.infer(*[x.type for x in inputs])
    if not isinstance(types, TensorType):
        return Node(op, inputs, types).outputs
    data = _fold(op, inputs, types)
    if data is not None and not isinstance(op, Constant | core.Broadcast):  # rewrites look for broadcasts
        op, inputs = Constant(data, types.dtype), ()
    outputs = Node(op, inputs, (types,)).outputs
    outputs[0].data = None if data is None else _settled(data, types.dtype)
    return outputs


def apply(op: Op, *inputs: Value) -> Value:
    return apply_many(op, *inputs)[0]


def reapply(node: Node, inputs: Sequence[Value]) -> tuple[Value, ...]:
    """Builds a node's op on other operands. Where their types are as before, it skips the shape rule."""
    can_fold = True
    for old, new in zip(node.inputs, inputs, strict=True):
        if (new.type is not old.type and new.type != old.type) or not is_static(new.shape):
            return apply_many(node.op, *inputs)  # a shape rule may also record a guard on a symbol
        can_fold &= new.data is not None
    if can_fold:
        return apply_many(node.op, *inputs)
    return Node(node.op, tuple(inputs), map(_type_of, node.outputs)).outputs


def _fold(op: Op, inputs: Sequence[Value], result: TensorType) -> Array | None:
    """Computes a small result of known operands in NumPy, or returns None.

    As at run time, 16-bit floats are computed in float32, and the result is left unrounded.
    """
    if isinstance(op, Constant):
        return op.value
    for x in inputs:
        if x.data is None:
            return None
    if not is_static(result.shape) or max(static((product(result.shape), *result.shape))) > MAX_FOLDED_SIZE:
        return None
    if any(holds_dims(x) and (is_float(x.dtype) or not op.folds_dims) for x in inputs):
        return None  # arithmetic on Dims is integer arithmetic
    with np.errstate(all="ignore"):
        data = op.fold(*map(_unrounded, inputs))
    dtype = FLOAT32 if result.dtype in HALF_FLOATS else result.dtype
    return None if data is None else _settled(np.asarray(data), dtype)


def _unrounded(x: Value) -> Array:
    """The known elements of `x`. Those of a 16-bit float come in float32, not rounded to 16 bits."""
    data = _fold(x.op, x.inputs, x.type) if x.dtype in HALF_FLOATS else x.data
    assert data is not None
    return _settled(data, FLOAT32) if x.dtype in HALF_FLOATS else data


def _settled(data: Array, dtype: DType) -> Array:
    """Converts `data` to `dtype`, unless it holds Dims."""
    if data.dtype == dtype or (data.dtype == STRING and any(isinstance(x, Dim) for x in data.flat)):
        return data
    if data.dtype == STRING:
        data = np.array(data.tolist()).reshape(data.shape)
    with np.errstate(all="ignore"):
        return data.astype(dtype)


def ancestors(
    outputs: Iterable[Value], stop: Container[Value] = (), *, among: Callable[[Node], bool] | None = None
) -> list[Node]:
    """The nodes needed to compute `outputs`, each after its operands.

    The search ends at the values in `stop`, and at the nodes that `among` rejects. Neither is included.
    """
    seen: set[Node] = set()
    pending = list(outputs)
    while pending:
        node = (value := pending.pop()).node
        if node not in seen and value not in stop and (among is None or among(node)):
            seen.add(node)
            pending += node.inputs
    return sorted(seen, key=_serial)


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """The nodes that compute `outputs` from `inputs`. An input may be any value: the graph is cut there."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return ancestors(self.outputs, set(self.inputs))

    def all_nodes(self) -> Iterator[Node]:
        """Yields the graph's nodes, and those inside their bodies at any depth."""
        for node in self.nodes:
            yield node
            for body in node.op.bodies.values() if node.op.body_names else ():
                yield from body.all_nodes()

    @cached_property
    def kinds(self) -> set[type[Op]]:
        """The classes of its ops, with those inside bodies."""
        holders = self.nodes_of(*(kind for kind in self._by_kind if kind.body_names))
        return set(self._by_kind).union(*(body.kinds for x in holders for body in x.op.bodies.values()))

    @cached_property
    def _by_kind(self) -> dict[type[Op], list[Node]]:
        nodes = defaultdict(list)
        for node in self.nodes:
            nodes[type(node.op)].append(node)
        return nodes

    def nodes_of(self, *kinds: type[Op]) -> list[Node]:
        """Its own nodes whose ops are of these classes, in order."""
        found = [nodes for kind, nodes in self._by_kind.items() if issubclass(kind, kinds)]
        return sorted(itertools.chain(*found), key=_serial)

    @cached_property
    def weights(self) -> tuple[str, ...]:
        """The names of the weights that the graph reads."""
        return tuple(node.op.name for node in self.nodes if isinstance(node.op, Weight))

    @cached_property
    def users(self) -> dict[Value, list[Node | None]]:
        """The nodes that use each value, once for each use. None stands for a use as an output."""
        users: dict[Value, list[Node | None]] = {}
        for node in self.nodes:
            for x in node.inputs:
                users.setdefault(x, []).append(node)
        for x in self.outputs:
            users.setdefault(x, []).append(None)
        return users

    @cached_property
    def digest(self) -> str:
        """A hash that is equal for graphs that compute the same thing in the same way."""
        return hashlib.blake2b("\n".join(self._lines()).encode(), digest_size=16).hexdigest()

    def _lines(self) -> list[str]:
        names = {x: f"%{i}" for i, x in enumerate(self.inputs)}
        fresh = itertools.count(len(self.inputs))
        lines = [f"inputs {', '.join(f'{names[x]}: {x}' for x in self.inputs)}"]
        for node in self.nodes:
            operands = "".join(f" {names[x]}" for x in node.inputs)
            names.update((y, f"%{next(fresh)}") for y in node.outputs)
            lines.append(f"{', '.join(f'{names[y]}: {y}' for y in node.outputs)} = {node.op}{operands}")
        return [*lines, f"outputs {', '.join(names[y] for y in self.outputs)}"]

    def listing(self) -> str:
        """The graph as text, a line per node. The body of a loop, branch or composite is indented."""
        first, *middle, last = self._lines()
        lines = [first]
        for node, line in zip(self.nodes, middle, strict=True):
            lines.append(f"{line}  # {plain(node.origin)}" if node.origin else line)
            for body in node.op.bodies.values():
                lines.extend(f"    {inner}" for inner in body.listing().splitlines())
        return "\n".join([*lines, last])

    def __repr__(self) -> str:
        return f"Graph(#{self.digest})"
