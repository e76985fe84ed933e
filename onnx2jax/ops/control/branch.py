"""The If operator."""

from collections.abc import Iterator, Sequence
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
    """Compiles a branch if both sides give the same types. Otherwise it reads the condition."""
    condition = truth(condition)
    if condition.data is None:
        start = next_serial()
        claims: tuple[list[Value], list[Value]] = [], []
        sides = [_speculate(then_branch, start, claims[0]), _speculate(else_branch, start, claims[1])]
        if (guide := core.guide.get()) is not None:
            joined = _join_padded(condition, sides, claims, start, guide)
            return (
                (then_branch if _choose(condition, sides, guide) else else_branch)()
                if joined is None
                else joined
            )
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
    """Expands a branch before it is known to be taken, and returns its results.

    It returns the error instead if the branch is invalid for these shapes, or must read a value of its own.
    """
    scope = core.current_scope()
    outermost = start if scope.branch_start is None else scope.branch_start
    try:
        with core.within(replace(scope, branch_start=outermost, claims=claims)):
            return branch()
    except SPECULATION_ERRORS as error:
        if isinstance(error, Undecided) and not scope.resolver.can_read and core.guide.get() is None:
            raise
        return copy(error)  # without its traceback, whose frames would keep a call's arrays alive


def _assume_taken(condition: Value, first: list[Value], second: list[Value], *, start: int) -> bool:
    """Assumes the claims of the branch that is taken, and returns whether they hold."""
    return core.assume(*core.join_branches(condition, [all_hold(first)], [all_hold(second)], start))


def _form(item: Item | None, *, sized: bool = True) -> object:
    inner = _form(item.item, sized=sized) if isinstance(item, core.Maybe) else None
    return type(item), inner, [x.type if sized else (x.dtype, x.rank) for x in core.tensors_in(item)]


def _tensors(first: list[Item], second: list[Item], *, sized: bool) -> tuple[list[Value], list[Value]] | None:
    """The tensors in the results of both sides, or None if they do not pair up."""
    forms = [[_form(item, sized=sized) for item in side] for side in (first, second)]
    if forms[0] != forms[1] or any(isinstance(x, core.Tail) for x in first):
        return None
    if_true, if_false = ([x for item in side for x in core.tensors_in(item)] for side in (first, second))
    return if_true, if_false


def _refilled(item: Item, results: Iterator[Value]) -> Item:
    if isinstance(item, core.TensorList):
        return core.TensorList(tuple(next(results) for _ in item.items), item.dtype)
    if isinstance(item, core.Maybe):
        return replace(item, item=None if item.item is None else _refilled(item.item, results))
    return next(results)


def _join(condition: Value, first: list[Item], second: list[Item], *, start: int) -> list[Item] | None:
    if (pair := _tensors(first, second, sized=True)) is None:
        return None
    try:
        results = iter(core.join_branches(condition, *pair, start))
    except Undecided:
        return None
    return [_refilled(item, results) for item in first]


def _join_padded(
    condition: Value,
    sides: Sequence[list[Item] | Exception],
    claims: Sequence[list[Value]],
    start: int,
    guide: core.Guide,
) -> list[Item] | None:
    """Joins both sides into a compiled branch on bounded sizes, or returns None if they do not pair up.

    Only the ranks must agree. Each side pads its results, and returns their sizes too.
    """
    first, second = sides
    if isinstance(first, Exception) or isinstance(second, Exception):
        return None
    if (pair := _tensors(first, second, sized=False)) is None:
        return None
    differing = [
        (i, axis, guide.bound_of(core.max_size(m, n)))
        for i, (a, b) in enumerate(zip(*pair, strict=True))
        for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True))
        if m != n
    ]
    count = len(pair[0])
    for ys, own in zip(pair, claims, strict=True):
        for i, axis, room in differing:
            ys.append(core.constant(size := ys[i].shape[axis], core.dtypes.INT64))
            ys[i] = core.pad_axis(ys[i], axis, 0, room - size)
        ys += [all_hold(own)] if any(claims) else []
    results = list(core.join_branches(condition, *pair, start))
    if any(claims):
        core.assume(results.pop())
    for (i, axis, _), length in zip(differing, results[count:], strict=True):
        results[i] = core.narrow(results[i], axis, 0, guide.define(length))
    joined = iter(results)
    return [_refilled(item, joined) for item in first]


def _choose(condition: Value, sides: Sequence[list[Item] | Exception], guide: core.Guide) -> bool:
    """Picks the one side that a graph on bounded sizes will serve, with a guard that it is the one taken."""
    if (answer := guide.choose(condition)) is not None:
        return answer
    for side in sides:
        if isinstance(side, Undecided):
            raise side
    if all(isinstance(side, list) for side in sides):
        raise Undecided("data decides between branches whose results differ in rank")
    answer = isinstance(sides[0], list)
    core.assume(condition if answer else ~condition)
    return answer


def _either(a: Item, b: Item) -> Item:
    if isinstance(a, Value) and isinstance(b, Value):
        return a if a is b and a.data is None else core.parameter(either_type(a.type, b.type))
    raise Undecided("the branches give different sequences or optionals")
