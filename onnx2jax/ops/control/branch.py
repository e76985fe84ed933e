"""If."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import (
    Item,
    Undecided,
    Value,
)
from onnx2jax.core.graph import next_serial
from onnx2jax.ops.control.subgraph import SPECULATION_ERRORS, all_hold, either_type, truth
from onnx2jax.ops.registry import Static, Subgraph, operator


@operator("If")
def if_(condition: Static, *, then_branch: Subgraph, else_branch: Subgraph) -> Sequence[Item]:
    """A compiled branch if both sides give the same types. Otherwise the condition is read."""
    condition = truth(condition)
    if condition.data is None:
        start = next_serial()
        claims: tuple[list[Value], list[Value]] = [], []
        sides = [_speculate(then_branch, start, claims[0]), _speculate(else_branch, start, claims[1])]
        valid = [side for side in sides if isinstance(side, list)]
        joined = _join(condition, *valid, start=start) if len(valid) == 2 else None
        if joined is not None and (not any(claims) or _assume_taken(condition, *claims, start=start)):
            return joined
        scope = core.current_scope()
        if valid and not scope.resolver.can_read:
            return [_either(a, b) for a, b in zip(valid[0], valid[-1], strict=True)]
        if scope.branch_start is not None and not any(claims):
            # A second expansion would give the same, and double the work at each level of nesting.
            if isinstance(taken := sides[not core.read(condition)], Exception):
                raise taken
            return taken
    return (then_branch if core.read(condition) else else_branch)()


def _speculate(branch: Subgraph, start: int, claims: list[Value]) -> list[Item] | Exception:
    """The error if the branch is invalid for these shapes, or must read a value of its own."""
    scope = core.current_scope()
    outermost = start if scope.branch_start is None else scope.branch_start
    try:
        with core.within(replace(scope, branch_start=outermost, claims=claims)):
            return branch()
    except SPECULATION_ERRORS as error:
        if isinstance(error, Undecided) and not scope.resolver.can_read:
            raise
        return copy(error)  # without its traceback, whose frames would keep a call's arrays alive


def _assume_taken(condition: Value, first: list[Value], second: list[Value], *, start: int) -> bool:
    """Whether the claims of the branch that is taken hold."""
    return core.assume(*core.join_branches(condition, [all_hold(first)], [all_hold(second)], start))


def _form(item: Item | None) -> object:
    inner = _form(item.item) if isinstance(item, core.Maybe) else None
    return type(item), inner, [x.type for x in core.tensors_in(item)]


def _join(condition: Value, first: list[Item], second: list[Item], *, start: int) -> list[Item] | None:
    if list(map(_form, first)) != list(map(_form, second)) or any(isinstance(x, core.Tail) for x in first):
        return None
    if_true, if_false = ([x for item in side for x in core.tensors_in(item)] for side in (first, second))
    try:
        results = iter(core.join_branches(condition, if_true, if_false, start))
    except Undecided:
        return None

    def refilled(item: Item) -> Item:
        if isinstance(item, core.TensorList):
            return core.TensorList(tuple(next(results) for _ in item.items), item.dtype)
        if isinstance(item, core.Maybe):
            return replace(item, item=None if item.item is None else refilled(item.item))
        return next(results)

    return list(map(refilled, first))


def _either(a: Item, b: Item) -> Item:
    if isinstance(a, Value) and isinstance(b, Value):
        return a if a is b and a.data is None else core.parameter(either_type(a.type, b.type))
    raise Undecided("the branches give different sequences or optionals")
