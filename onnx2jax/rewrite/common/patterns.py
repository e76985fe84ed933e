"""Matches a formula against the graph, whatever broadcasts and float casts an exporter has put into it.

A formula is a name, which stands for any value, and for the same one each time; a number; a list of
alternatives; or a tuple of an op's name and its operands' formulas. "sum", "mean" and "max" are
reductions that keep their axes, and all of those in one formula must be over the same axes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import isclose
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import STANDARD_FLOATS

Formula: TypeAlias = "str | float | list[Formula] | tuple[Formula, ...]"


@dataclass(frozen=True)
class Match:
    values: dict[str, Value]
    axes: tuple[int, ...] = ()


def find(formula: Formula, x: Value) -> Match | None:
    return next(_matches([formula], [x], Match({})), None)


def _matches(formulas: Sequence[Formula], values: Sequence[Value], found: Match) -> Iterator[Match]:
    """Yields each way to extend the match `found`, so that each formula matches its value."""
    if not formulas:
        yield found
        return
    (formula, *later), x, rest = formulas, _bare(values[0]), values[1:]
    match formula:
        case str() if found.values.get(formula, x) is x:
            yield from _matches(later, rest, Match(found.values | {formula: x}, found.axes))
        case float() if x.data is not None and x.size == 1 and not core.holds_dims(x):
            if isclose(float(x.data.item()), formula, rel_tol=4e-3):  # as near as bfloat16 gets
                yield from _matches(later, rest, found)
        case list():
            for option in formula:
                yield from _matches([option, *later], values, found)
        case (name, *parts) if not isinstance(formula, str):
            for operands, axes in _readings(x, name):
                if not axes or found.axes in ((), axes):
                    known = Match(found.values, axes) if axes else found
                    yield from _matches([*parts, *later], [*operands, *rest], known)


def _bare(x: Value) -> Value:
    match x:
        case Value(core.Broadcast(), (source,)) if source.rank in (0, x.rank):
            return _bare(source)
        case Value(core.Convert() | core.Unary("rounded"), (source,)) if source.dtype in STANDARD_FLOATS:
            return _bare(source) if x.dtype in STANDARD_FLOATS else x
    return x


def _readings(x: Value, name: Formula) -> Sequence[tuple[Sequence[Value], tuple[int, ...]]]:
    """The operands and the reduced axes, for each way in which `x` is the op of that name."""
    match x:
        case Value(core.Reshape(shape), (reduced,)) if found := _reduction(_bare(reduced), name):
            y, axes = found
            return [([y], axes)] * (shape == tuple(1 if i in axes else n for i, n in enumerate(y.shape)))
        case Value(core.IntegerPow(exponent), operands) if name == f"power{exponent}":
            return [(operands, ())]
        case Value(core.Binary("add" | "mul" as kind), (a, b)) if kind == name:
            return [([a, b], ()), ([b, a], ())]
        case Value(core.Unary(other) | core.Binary(other), operands) if other == name != "max":
            return [(operands, ())]
    return []


def _reduction(x: Value, name: Formula) -> tuple[Value, tuple[int, ...]] | None:
    match x:
        case Value(core.Reduce(kind, axes), (y,)) if kind == name:
            return y, axes
        case Value(core.Binary("div" | "mul" as kind), (total, factor)) if name == "mean":
            if (
                (found := _reduction(total, "sum"))
                and (known := _bare(factor).data) is not None
                and known.size == 1
            ):
                count, number = core.product(found[0].shape[i] for i in found[1]), known.item()
                is_reciprocal = (
                    isinstance(count, int)
                    and isinstance(number, float)
                    and isclose(number * count, 1, rel_tol=1e-6)
                )
                return found if (number == count if kind == "div" else is_reciprocal) else None
    return None
