"""Turns the nodes of a core graph into terms. It has the tools of the rules, which spell one op each."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial, singledispatch
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Dim, Graph, Node, Op, Size, UnsupportedError, Value, dtypes
from onnx2jax.core.dim import interpret
from onnx2jax.core.dtypes import DType
from onnx2jax.core.graph import origin
from onnx2jax.layers.order import PRODUCTS
from onnx2jax.lowering.sub_byte import CARRIERS
from onnx2jax.reader.exporters import ModulePath, common_path
from onnx2jax.source.printing import Functions
from onnx2jax.source.terms import Leaf, Level, Text, infix, is_literal, is_number, term

Terms: TypeAlias = Value | Sequence[Value]
Idiom: TypeAlias = Callable[["Speller", Value], Value | None]
_NEGATION = "-{0:8}"
_MOVES = core.Reshape | core.Transpose | core.Reverse


@singledispatch
def spell(op: Op, s: "Speller", y: Value, *operands: Value) -> Terms:
    """The terms of a node's results, of which `y` is the first. Each core op registers its own rule."""
    raise UnsupportedError(f'node "{y.node.origin}": {type(op).__name__} has no plain JAX form')


@dataclass
class Script:
    """What all the graphs of one model share."""

    functions: Functions
    paths: Mapping[str, ModulePath]  # of the weights whose names tell
    is_wide: bool
    idioms: Sequence[Idiom]
    symbols: Callable[[str], Value]  # gives the term of a size
    known: dict[Hashable, Value] = field(default_factory=dict)


@dataclass(frozen=True)
class _Size:
    """The term of a size, with the arithmetic that `interpret` needs."""

    script: Script
    value: Value

    def combined(self, sign: str, other: "_Size") -> "_Size":
        a, b = self.value, other.value
        if sign == "+" and isinstance(b.op, core.Constant) and b.op.value < 0:
            sign, b = "-", -b
        if sign == "+" and _is_negation(a) != _is_negation(b):
            sign, a, b = ("-", a, b.inputs[0]) if _is_negation(b) else ("-", b, a.inputs[0])
        if sign == "*" and isinstance(b.op, core.Constant) and b.op.value == -1:
            y = term(_NEGATION, a, level=Level.UNARY, is_number=True)
        elif sign in ("min", "max"):
            y = term(f"{sign}({{0}}, {{1}})", a, b, is_number=True)
        elif sign == "broadcast":
            y = term("np.broadcast_shapes({0}, {1})[0]", a, b, is_number=True)
        else:
            y = infix(sign, a, b, is_number=True)
        key = y.op, *(x.op if is_literal(x) else x for x in y.inputs)
        return _Size(self.script, self.script.known.setdefault(key, y))

    def __add__(self, other: "_Size") -> "_Size":
        return self.combined("+", other)

    def __mul__(self, other: "_Size") -> "_Size":
        return self.combined("*", other)


class Speller:
    """Spells one graph. A term may have a smaller shape than its value, to which it would broadcast."""

    def __init__(
        self, script: Script, graph: Graph, inputs: Iterable[Value], has_params: bool = True
    ) -> None:
        self.script, self.graph, self._has_params = script, graph, has_params
        self._terms = dict(zip(graph.inputs, inputs, strict=True))
        self._inputs, self._whole = set(graph.inputs), dict[Value, Value]()
        for node in graph.nodes:
            token = origin.set(node.origin)
            results = self._spelled(node)
            origin.reset(token)
            self._terms.update(
                zip(node.outputs, [results] if isinstance(results, Value) else results, strict=True)
            )

    def _spelled(self, node: Node) -> Terms:
        y = node.outputs[0]
        if self.is_stored(y):
            return self.weight(y)
        for idiom in self.script.idioms:
            if (found := idiom(self, y)) is not None:
                return found
        return spell(node.op, self, y, *node.inputs)

    def outputs(self) -> list[Value]:
        return list(map(self.full, self.graph.outputs))

    def is_made(self, x: Value) -> bool:
        """Whether `x` is made in this graph, so that its operands have terms."""
        return x not in self._inputs

    def is_inner(self, x: Value) -> bool:
        """Whether `x` is made in this graph for one use, so that an idiom may take it apart."""
        return self.is_made(x) and len(self.graph.users.get(x, ())) == 1

    @cached_property
    def before_steps(self) -> set[Value]:
        """The values whose last bit may show, since a rounding or a comparison follows before any product."""
        found: set[Value] = set()
        for node in reversed(self.graph.nodes):
            passes = not isinstance(node.op, PRODUCTS | core.Composite | core.Softmax)
            if _is_step(node, self.graph) or (passes and not found.isdisjoint(node.outputs)):
                found.update(node.inputs)
        return found

    def loose(self, x: Value) -> Value:
        """The term of `x`, which may be a Python number, or may have to be broadcast."""
        return self._terms[x]

    def array(self, x: Value) -> Value:
        """The term of `x` as an array, which may have to be broadcast."""
        own = self._terms[x]
        return (
            term(f"jnp.asarray({{0}}, {self.dtype(x.dtype)})", own, type_=own.type) if is_number(own) else own
        )

    def full(self, x: Value) -> Value:
        """The term of `x` as an array of its own shape."""
        if x not in self._whole:
            self._whole[x] = self._broadcast(x)
        return self._whole[x]

    def _broadcast(self, x: Value) -> Value:
        own = self._terms[x]
        if own.shape == x.shape:
            return self.array(x)
        operands, axes = (
            [own],
            [i for i, (a, b) in enumerate(zip(own.shape, x.shape, strict=False)) if a != b],
        )
        if own.rank == x.rank and len(axes) == 1 and own.shape[axes[0]] == 1:
            count = self.size(x.shape[axes[0]], operands)
            return term(f"jnp.repeat({{0}}, {count}, axis={axes[0]})", *operands, type_=x.type)
        shape = self.shape(x.shape, operands)
        call = (
            f"jnp.full({shape}, {{0}}, {self.dtype(x.dtype)})"
            if is_number(own)
            else f"jnp.broadcast_to({{0}}, {shape})"
        )
        return term(call, *operands, type_=x.type)

    def dtype(self, dtype: DType) -> str:
        return f"jnp.{self.held(dtype).name}"

    def held(self, dtype: DType) -> DType:
        """The type that holds a core type's values in the source."""
        narrow = {} if self.script.is_wide else {dtypes.INT64: dtypes.INT32, dtypes.UINT64: dtypes.UINT32}
        return CARRIERS.get(dtype, narrow.get(dtype, dtype))

    def size(self, size: Size, operands: list[Value]) -> str:
        """A size, for a template with these operands. It is read from one of those, or is added to them."""
        if not isinstance(size, Dim):
            return str(size)
        for i, x in enumerate(operands):
            if size in x.shape:
                return f"{{{i}:9}}.shape[{x.shape.index(size)}]"
        operands.append(self.size_term(size))
        return f"{{{len(operands) - 1}:5}}"

    def shape(self, sizes: Sequence[Size], operands: list[Value]) -> str:
        return f"({', '.join(self.size(n, operands) for n in sizes)}{',' * (len(sizes) == 1)})"

    def size_term(self, size: Size) -> Value:
        script = self.script
        signs = {
            x: partial(lambda sign, a, b: a.combined(sign, b), x) for x in ("//", "min", "max", "broadcast")
        }
        result: _Size = interpret(
            size,
            lambda n: _Size(script, core.constant(n, dtypes.INT64)),
            lambda name, _: _Size(script, script.symbols(name)),
            signs,
        )
        return result.value

    def is_stored(self, x: Value) -> bool:
        """Whether `x` is a weight, or moves one that has no other use, so the params can hold it so."""
        if not self._has_params or (isinstance(x.op, core.Reshape) and only_ones(x, x.inputs[0])):
            return False
        while self.is_made(x) and isinstance(x.op, _MOVES) and self.is_inner(x.inputs[0]):
            if not core.is_static(x.shape):
                return False
            x = x.inputs[0]
        is_table = isinstance(x.op, core.Constant) and x.op.value.size > 16 and not core.holds_dims(x)
        return x not in self._inputs and (is_table or isinstance(x.op, core.Weight)) and x.dtype.kind != "O"

    def leaf(self, content: Value | Mapping[str, Value], kind: str = "weight") -> Value:
        """An entry of the params, named after the module of its weights."""
        parts = (content,) if isinstance(content, Value) else tuple(content.values())
        paths = [self.script.paths[x] for x in Graph((), parts).weights if x in self.script.paths]
        if isinstance(content, Value):
            path = paths[0][:-1] if paths and paths[0][-1] == "weight" and paths[0][1:] else (*paths, ())[0]
        else:
            path = common_path(x[:-1] for x in paths) or (*paths, ())[0]
        return core.apply(Leaf(content, path, kind))

    def weight(self, x: Value, kind: str = "weight") -> Value:
        """The term that reads a stored tensor from the params. One that is not trained gets no gradient."""
        source = core.ancestors([x])[0].op
        y = self.leaf(x, kind if isinstance(source, core.Weight) else "table")
        if dtypes.is_float(x.dtype) and not (isinstance(source, core.Weight) and source.is_param):
            y = term("lax.stop_gradient({0})", y, type_=x.type)
        if stored_type(self.held(x.dtype)) != self.held(x.dtype):
            y = term(f"{{0:9}}.astype({self.dtype(x.dtype)})", y, type_=x.type)
        return y


def _is_negation(x: Value) -> bool:
    return isinstance(x.op, Text) and x.op.template == _NEGATION


def only_ones(a: Value, b: Value) -> bool:
    """Whether two shapes differ only in axes of size 1."""
    return [n for n in a.shape if n != 1] == [n for n in b.shape if n != 1]


def _is_step(node: Node, graph: Graph) -> bool:
    """Whether its result jumps where an operand passes some number. The test of a ReLU makes no jump."""
    match node.op:
        case core.Compare():
            users = graph.users[node.outputs[0]]
            is_kink = all(
                x and x.op == core.Select() and not {*x.inputs}.isdisjoint(node.inputs) for x in users
            )
            limits = (x.inputs[0] if isinstance(x.op, core.Broadcast) else x for x in node.inputs)
            return not (is_kink and any(x.data is not None and bool((x.data == 0).all()) for x in limits))
        case core.Convert(dtype):
            return not dtypes.is_float(dtype)
        case core.Unary(name) | core.Binary(name):
            return name in ("floor", "ceil", "round", "sign", "rem")
    return isinstance(node.op, core.ArgReduce | core.TopK | core.Sort)


def stored_type(dtype: DType) -> DType:
    """The type in which the .npz file holds a tensor. NumPy cannot read its narrow floats back."""
    return (
        dtypes.FLOAT32 if dtype.kind not in "biufc" or (dtype.kind == "f" and dtype.itemsize == 1) else dtype
    )
