"""The axes that are free in name only, such as a cache's head size where the file has a symbol for it."""

from collections import ChainMap
from collections.abc import Collection, Mapping
from contextlib import suppress

from onnx2jax import core
from onnx2jax.core import Dim, Item, ShapeError, Size, Undecided, Value
from onnx2jax.core.guards import equalities
from onnx2jax.expand import Operators, SymbolicExpansion
from onnx2jax.reader import OnnxGraph, OnnxNode
from onnx2jax.runtime.program import Program


def implied_sizes(program: Program) -> dict[str, int]:
    """The inputs' symbols that the operators force to one number.

    A size that may be 1 or another, as in a broadcast, is not forced. Nor is one that only a loop or a branch
    needs, unless a flag among the inputs picks that branch, as in a merged decoder.
    """
    return dict(program.store.planned(implied_sizes, lambda: _find(program)))


def _find(program: Program) -> dict[str, int]:
    free = [str(n) for spec in program.signature[0] for n in spec.shape or () if isinstance(n, Dim)]
    if not free:
        return {}
    expansion = _Listening(program.operators)
    program.expand_symbolic(expansion)
    solved = _solve(expansion.zeros)
    return {name: solved[name] for name in free if name in solved}


class _Listening(SymbolicExpansion):
    """An expansion that collects in `zeros` the sizes that shape rules need to be 0."""

    def __init__(self, custom: Operators) -> None:
        super().__init__(custom)
        self.zeros: set[Dim] = set()
        self._counts = True  # whether the current graph's needs are the model's

    def expand_node(self, node: OnnxNode, items: ChainMap[str, Item]) -> None:
        has_bodies = any(isinstance(x, OnnxGraph) for x in node.attributes.values())
        token, counts = equalities.set(self.zeros if self._counts and not has_bodies else None), self._counts
        self._counts = counts and node.op_type == "If" and _is_input(items.get(node.inputs[0]))
        try:
            super().expand_node(node, items)
        finally:
            equalities.reset(token)
            self._counts = counts


def _is_input(item: Item | None) -> bool:
    return isinstance(item, Value) and isinstance(item.op, core.Parameter) and bool(item.op.name)


def _solve(zeros: Collection[Dim]) -> dict[str, int]:
    """Finds the symbols that make these sizes 0. One that two branches give two values stays free."""
    known: dict[str, int] = {}
    while True:
        roots: dict[str, set[int]] = {}
        for zero in zeros:
            for name in zero.symbols - known.keys():
                with suppress(Undecided, ShapeError, ZeroDivisionError):
                    if (root := _root(zero, name, known)) is not None:
                        roots.setdefault(name, set()).add(root)
        if not (found := {name: min(values) for name, values in roots.items() if len(values) == 1}):
            return known
        known |= found


def _root(zero: Dim, name: str, known: Mapping[str, int]) -> int | None:
    """The value of `name` that makes `zero` 0, if `zero` is linear in it. Other sizes count as positive."""
    whole, offset, at_one = (_at(zero, {**known, name: n}) for n in (core.symbol(name), 0, 1))
    slope = at_one - offset
    if slope == 0 or whole != slope * core.symbol(name) + offset:
        return None
    root = -offset // slope
    if not isinstance(root, int) or root * slope + offset != 0:
        return None
    return root if root > 0 or (root == 0 and isinstance(slope, int)) else None


def _at(size: Dim, values: Mapping[str, Size]) -> Size:
    return core.substitute(size, {name: values.get(name, core.symbol(name)) for name in size.symbols})
