"""What an operator can ask of the expansion around it: the values of tensors, and random keys."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Literal, Protocol

import numpy as np

from onnx2jax.core.dim import Dim, Shape, Size, is_static, static
from onnx2jax.core.dtypes import INT64, UINT32, Array, DType, is_integer
from onnx2jax.core.elementwise import convert
from onnx2jax.core.errors import ShapeError, Undecided
from onnx2jax.core.graph import MAX_FOLDED_SIZE, Value, apply, holds_dims
from onnx2jax.core.guards import guide
from onnx2jax.core.layout import Concat, flatten
from onnx2jax.core.sources import FoldIn, Random, constant


class Resolver(Protocol):
    """Supplies what an expansion cannot tell from shapes alone: the elements of tensors, or new symbols.

    At load it can read nothing, and invents symbols for unknown sizes. In a call it reads, and invents none.
    """

    can_read: bool
    steps: int  # how many stages have run

    def read(self, value: Value, optional: bool) -> Array | None:
        """Compute `value` now. If it is a tracer: None when `optional`, else DynamicShapeError."""

    def keep(self, values: Sequence[Value]) -> None:
        """Compute `values` now if that can be done, so that later stages start from them.

        The first gets a stage of its own, and so can be read even if the others are traced.
        """

    def rely_on(self, claim: Value) -> None:
        """Where this traced boolean is false, mark the model's outputs that follow from the current node."""

    def feed(self, array: Array) -> Value:
        """Makes `array` an argument of its stage, not a constant, so other arrays reuse the compilation."""

    def invent(self) -> Dim:
        """A new symbol, for a size that cannot be read."""


@dataclass(frozen=True)
class Scope:
    resolver: Resolver
    key: Value  # the random key
    seeded_key: Value | None = None  # the key for nodes that have a seed; None to use `key`
    stream: int = 0  # folded into the key, so that each ONNX node gets its own random numbers
    branch_start: int | None = None  # nodes with a later serial number are inside a run-time branch
    claims: list[Value] | None = None  # what a compiled body has assumed, for its operator to check


_scope: ContextVar[Scope] = ContextVar("scope")


def current_scope() -> Scope:
    return _scope.get()


@contextmanager
def within(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def noting(claims: list[Value] | None) -> Iterator[None]:
    with within(replace(current_scope(), claims=claims)):
        yield


def assume(claim: Value) -> bool:
    """Assumes that the boolean scalar `claim` is true. It returns False only if the claim is known to fail.

    The claim is read if it can be. In a compiled body it is recorded for the enclosing operator to check. If
    it is a tracer, the model's outputs show where it fails.
    """
    scope = current_scope()
    try:
        data = try_read(claim) if guide.get() is None else claim.data
    except Undecided:
        if scope.claims is None:
            raise
        data = None
    if data is not None:
        return bool(data)
    if scope.claims is None:
        scope.resolver.rely_on(claim)
    else:
        scope.claims.append(claim)
    return True


def try_read(value: Value, optional: bool = True) -> Array | None:
    """The elements of a small tensor, or None if a JAX transformation hides them. See `read`."""
    if holds_dims(value):
        raise Undecided("symbolic sizes are needed as numbers")
    if value.data is not None:
        return value.data
    if value.size == 0 and is_static(value.shape):
        return np.empty(static(value.shape), value.dtype)
    scope = current_scope()
    if scope.branch_start is not None and value.node.serial > scope.branch_start:
        raise Undecided("a value is needed inside a branch that may not be taken")
    return scope.resolver.read(value, optional)


def read(value: Value) -> Array:
    """The elements of a small tensor that decides a shape.

    If they depend on data, a direct call computes them and goes on in a new stage, specialised
    to them. So read as little as possible: a count rather than a mask.
    """
    data = try_read(value, optional=False)
    assert data is not None
    return data


def read_ints(value: Value) -> tuple[int, ...]:
    return tuple(int(x) for x in read(value).flat)


def read_dims(value: Value) -> Shape:
    """Reads a tensor as integers of either sign, some of which may be symbolic."""
    if value.data is None or not holds_dims(value):
        return read_ints(value)
    return tuple(x if isinstance(x, Dim) else int(x) for x in value.data.flat)


def scalars(value: Value) -> list[Value]:
    """Splits a small tensor into scalars. Those that a Concat took from a constant stay known."""
    if isinstance(value.op, Concat) and value.rank == 1:
        return [x for part in value.inputs for x in scalars(part)]
    return [flatten(value)[i] for i in range(value.size)]


def read_sizes(value: Value) -> Shape:
    """Reads a tensor as sizes. They cannot be negative, so new symbols can stand for unknown ones."""
    whole = value if is_integer(value.dtype) else convert(value, INT64)
    try:
        return read_dims(whole)
    except Undecided:
        if isinstance(value.op, Concat) and value.rank == 1:  # the other parts may be known
            return tuple(size for part in value.node.inputs for size in read_sizes(part))
        if int(value.size) > MAX_FOLDED_SIZE:
            raise
        return tuple(map(unknown_size, scalars(whole)))


def read_size(value: Value) -> Size:
    sizes = read_sizes(value)
    if len(sizes) != 1:
        raise ShapeError(f"expected one number, not {value}")
    return sizes[0]


def unknown_size(value: Value | None = None) -> Size:
    """Makes a symbol for a size that cannot be read.

    That works at load, and on bounded sizes if the integer scalar `value` says what the symbol stands for.
    Otherwise it raises Undecided, so call it only after a read has raised Undecided.
    """
    if value is not None and (current := guide.get()) is not None:
        return current.define(value)
    return current_scope().resolver.invent()


def fold_in(key: Value, data: Value | int) -> Value:
    return apply(FoldIn(), key, constant(data % 2**32, UINT32) if isinstance(data, int) else data)


def random(
    distribution: Literal["normal", "uniform"], shape: Sequence[Size], dtype: DType, seed: int | None = None
) -> Value:
    """Draws random numbers, which are independent for each ONNX node, loop iteration and `seed`."""
    scope = current_scope()
    key = scope.key if seed is None or scope.seeded_key is None else scope.seeded_key
    return apply(Random(distribution, tuple(shape), dtype), fold_in(fold_in(key, scope.stream), seed or 0))
