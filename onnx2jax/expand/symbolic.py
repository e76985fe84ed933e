"""The expansion at load, on symbolic shapes. What it cannot decide, it leaves open."""

import re
from collections import ChainMap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Dim, Item, Size, TensorType, Undecided, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.core.graph import origin
from onnx2jax.expand.budget import Budget, Exhausted
from onnx2jax.expand.nodes import Operators, operator_of
from onnx2jax.expand.walk import Expansion
from onnx2jax.reader import Declared, OnnxGraph, OnnxNode
from onnx2jax.reader.schemas import infer_types

_MAX_SYMBOL = 200  # characters, so that a name alone never reaches the limit on a Dim


def size_stem(node_name: str) -> str:
    """The name of the first symbol that a node makes. Its later ones have a number after this name."""
    return re.sub(r"\W+", "_", node_name).strip("_")[-40:] + "_size"


def describe(name: str, item: Item) -> Declared:
    match item:
        case core.TensorList():
            return Declared(name, ("sequence", "tensor"), item.dtype)
        case core.Maybe():
            inner = Declared(name, dtype=item.dtype) if item.item is None else describe(name, item.item)
            return replace(inner, kinds=("optional", *inner.kinds))
        case core.Boxed():
            return Declared(name, (item.kind, "tensor"), item.dtype)
    return Declared(
        name, dtype=item.dtype, shape=tuple(n if isinstance(n, int) else None for n in item.shape)
    )


class SymbolicExpansion(Expansion):
    """Expands a graph on symbolic shapes, and reads no values.

    It also serves as the `Resolver` of its scope. A tensor whose type or rank it cannot tell is listed in
    `unknown`.
    """

    can_read = False
    steps = 0

    def __init__(self, custom: Operators) -> None:
        super().__init__(custom)
        self.unknown: dict[str, Declared] = {}
        self.reads: list[tuple[str, Value]] = []  # which node wanted which value
        self.symbols: dict[str, int] = {}  # each name, and how many begin with it
        self._budget = Budget()

    def read(self, value: Value, optional: bool) -> Array | None:
        self.reads.append((origin.get(), value))
        raise Undecided("a value is needed that only a call has")

    def feed(self, array: Array) -> Value:
        return core.constant(array)

    def keep(self, values: Sequence[Value]) -> None:
        """Does nothing, since no program runs at load."""

    def rely_on(self, claim: Value) -> None:
        """Does nothing, since no claim can be checked at load."""

    def invent(self) -> Dim:
        return self.new_symbol(size_stem(origin.get()))

    def new_symbol(self, stem: str) -> Dim:
        name = stem
        while name in self.symbols:
            self.symbols[stem] += 1
            name = f"{stem}{self.symbols[stem]}" if stem[-1].isalpha() else f"{stem}_{self.symbols[stem]}"
        self.symbols[name] = 1
        return core.symbol(name)

    def input_shapes(self, inputs: Sequence[Declared]) -> dict[str, core.Shape]:
        """The symbolic shape of each input that declares one. Each unnamed free axis gets its own symbol."""
        self.symbols |= {size: 1 for x in inputs for size in x.shape or () if isinstance(size, str)}

        def size_of(name: str, axis: int, size: int | str | None) -> Size:
            if size is None or (isinstance(size, str) and len(size) > _MAX_SYMBOL):
                return self.new_symbol(f"{name[-_MAX_SYMBOL:]}_dim{axis}")
            return core.symbol(size) if isinstance(size, str) else size

        return {
            x.name: tuple(size_of(x.name, axis, size) for axis, size in enumerate(x.shape))
            for x in inputs
            if x.shape is not None
        }

    def expand_node(self, node: OnnxNode, items: ChainMap[str, Item]) -> None:
        try:
            self._budget.visit(node)
            if operator_of(node, self.custom) and all(name in items for name in node.inputs if name):
                with self._budget.metered():
                    return super().expand_node(node, items)
        except Undecided:
            pass
        except Exhausted:
            if len(self.frames) > 1:  # give up on the whole of the outermost node
                raise
        self._leave_open(node, items)

    def _leave_open(self, node: OnnxNode, items: ChainMap[str, Item]) -> None:
        inputs = [describe(x, items[x]) if x in items else self.unknown.get(x) for x in node.inputs]
        for output in infer_types(node, inputs):
            if not output.name:
                continue
            if output.kinds != ("tensor",) or output.dtype is None or output.shape is None:
                self.unknown[output.name] = replace(output, shape=None)
            else:
                stem = re.sub(r"\W+", "_", output.name).strip("_")[-40:]
                shape = [
                    self.new_symbol(f"{stem}_dim{i}") if not isinstance(n, int) else n
                    for i, n in enumerate(output.shape)
                ]
                items[output.name] = core.parameter(TensorType(output.dtype, tuple(shape)))

    def used(self, node: OnnxNode) -> Collection[str]:
        """All of the node's outputs, so that every tensor gets a shape."""
        return [name for name in node.outputs if name]

    def results(self, graph: OnnxGraph, items: Mapping[str, Item]) -> list[Item]:
        if any(output.name not in items for output in graph.outputs):
            raise Undecided("the rank of a subgraph's output is unknown")
        return super().results(graph, items)
