"""The symbols that are not sizes of inputs: what each stands for, and its value if sizes alone decide it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from onnx2jax import core
from onnx2jax.core import Dim, Graph, Node, Size, TensorType, Undecided, Value
from onnx2jax.core.dtypes import Array


@dataclass(eq=False)
class Definition:
    """What a symbol stands for: the integer scalar `value`, or if that is None the bound of its one limit."""

    value: Value | None
    origin: str  # the ONNX node that needed it
    names: list[str]  # one value may be read several times, and `bounds=` may use any of those names
    limits: list[Size] = field(default_factory=list)  # sizes that the guards keep it from exceeding
    fits: Value | None = (
        None  # true if the value is within its bound; None if a loop or a branch around it checks that
    )


Definitions: TypeAlias = Mapping[str, Definition]  # in the order in which they were made


@dataclass(frozen=True, eq=False)
class GuardedGraph:
    """A symbolic graph, and the conditions under which it is right."""

    graph: Graph
    definitions: Definitions
    guards: Mapping[Dim, Value]  # each size that must not be negative, and the claim that it is not
    choices: Sequence[Value]  # the other claims that sizes alone decide
    claims: Sequence[Value]  # the claims that data decides

    @property
    def conditions(self) -> list[Value]:
        """Every condition that must hold for the graph to be right, as boolean scalars."""
        fits = [x.fits for x in self.definitions.values() if x.fits is not None]
        return [*self.guards.values(), *self.choices, *self.claims, *fits]

    def named_bounds(self, given: Mapping[str, int]) -> dict[str, int]:
        """The bounds in `given` that belong to defined symbols, by symbol.

        The user may give a bound under any of a symbol's names, and the least one counts.
        """
        return {
            name: min(given[x] for x in definition.names if x in given)
            for name, definition in self.definitions.items()
            if given.keys() & definition.names
        }


def symbols_of(item: object) -> set[str]:
    """The names of the symbols in a size, a shape or a type."""
    return set(_symbols(item))


def symbols_in(node: Node) -> set[str]:
    """The names of the symbols in a node's operand and result types, its attributes and its bodies."""
    types = [x.type for x in (*node.inputs, *node.outputs)]
    return symbols_of((*types, *vars(node.op).values()))


def _symbols(item: object) -> Iterator[str]:
    match item:
        case Dim():
            yield from item.symbols
        case TensorType():
            yield from _symbols(item.shape)
        case tuple():
            for part in item:
                if not isinstance(part, int):
                    yield from _symbols(part)
        case np.ndarray() if item.dtype == object:
            yield from _symbols(tuple(item.flat))
        case Graph():
            for node in item.nodes:
                yield from symbols_in(node)


class KnownSizes(dict[str, int]):
    """The value of each symbol: those given, and on demand those that follow from them.

    Any other symbol gets its value from `guess`, or without one raises Undecided.
    """

    def __init__(
        self, given: Mapping[str, int], definitions: Definitions, guess: Callable[[str], int] | None = None
    ) -> None:
        super().__init__(given)
        self.definitions, self._guess = definitions, guess

    def __missing__(self, name: str) -> int:
        value = self.definitions[name].value if name in self.definitions else None
        try:
            if value is None:
                raise Undecided(f'the size "{name}" is not known here')
            self[name] = int(self.compute(value))
        except Undecided:
            if self._guess is None:
                raise
            self[name] = self._guess(name)
        return self[name]

    def size(self, size: Size) -> int:
        try:
            return size.evaluate(self) if isinstance(size, Dim) else size
        except (ZeroDivisionError, core.ShapeError) as error:
            raise Undecided(f"{size} has no value for these sizes") from error

    def compute(self, value: Value) -> Array:
        """Computes `value` in NumPy, as an expansion on these sizes would fold it, or raises Undecided."""
        if not value.node.varies:
            nodes = core.ancestors([value], among=lambda node: node.outputs[0].data is None)
            known = {
                x: x.data for x in (value, *(x for node in nodes for x in node.inputs)) if x.data is not None
            }
            given = {x: self._numbers(x, data) for x, data in known.items()}
            arrays = core.evaluate_in_numpy([value], given, lambda x: core.is_static(x.shape))
            if value in arrays:
                return arrays[value]
        raise Undecided("a value depends on more than sizes")

    def _numbers(self, x: Value, data: Array) -> Array:
        if not core.holds_dims(x):
            return data
        return np.array([self.size(size) for size in data.flat]).astype(x.dtype).reshape(data.shape)
