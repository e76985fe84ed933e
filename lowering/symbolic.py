"""JAX's symbolic dims, which stand in for ints in a shape-polymorphic export.

JAX takes two sizes to be equal only if they are spelled alike, though it can prove more with `<=`.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import floordiv

import jax
import numpy as np
from jax import lax

from onnx2jax.core.dim import Size, interpret

_NO_LIMIT = 2**40  # more than any axis holds


def is_symbolic(size: int) -> bool:
    return bool(jax.export.is_symbolic_dim(size))


def at_most(a: int, b: int) -> bool:
    """Whether JAX can prove that a ≤ b, with the user's constraints."""
    try:
        return a <= b
    except jax.errors.InconclusiveDimensionOperation:
        return False


def equal(a: int, b: int) -> bool:
    return a == b or (at_most(a, b) and at_most(b, a))


def bounds(size: int) -> tuple[float, float]:
    """The narrowest interval that JAX can prove to hold `size`."""

    def first(holds: Callable[[int], bool]) -> int:
        return bisect_left(range(_NO_LIMIT), True, key=holds)

    low = first(lambda n: not at_most(n + 1, size))
    return low, first(lambda n: at_most(size, n)) if at_most(size, _NO_LIMIT) else float("inf")


def combine(kind: str, a: int, b: int) -> int:
    """The "min", "max" or "broadcast" of two sizes that may be JAX's symbolic dims."""
    if kind != "broadcast":
        result: int = jax.core.min_dim(a, b) if kind == "min" else jax.core.max_dim(a, b)
        return result
    if not (equal(a, 1) or equal(b, 1) or equal(a, b)):
        raise jax.errors.InconclusiveDimensionOperation(f"{a} and {b} may not broadcast")
    return b if equal(a, 1) else a


def evaluate(size: Size, sizes: Mapping[str, int], combine: Callable[[str, int, int], int] = combine) -> int:
    """Computes `size` from the JAX dims in `sizes`.

    Unlike `Dim.evaluate`, it can take the min or max of dims that JAX cannot compare.
    """
    functions = {kind: partial(combine, kind) for kind in ("min", "max", "broadcast")}
    return interpret(size, int, lambda name, _: sizes[name], {"//": floordiv, **functions})


def respelled(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Reshapes `x` to `shape`, which is its own shape written with other symbolic expressions.

    The reshape is gone once the sizes are numbers.
    """
    return x if x.shape == tuple(shape) else lax.reshape(x, shape)


def aligned(operands: Sequence[jax.Array], results: Iterable[Sequence[int]]) -> list[jax.Array]:
    """The operands, with one spelling for sizes that are provably equal. That of the results is preferred."""
    known = list(dict.fromkeys(size for shape in results for size in shape))

    def spelling(size: int) -> int:
        if size in known or not is_symbolic(size):
            return size
        known.append(size)
        return next(other for other in known if equal(size, other))

    return [respelled(x, list(map(spelling, x.shape))) for x in operands]


def at_least_one(x: jax.Array, axes: Iterable[int], fill: float = 0) -> jax.Array:
    """Pads each symbolic axis among `axes` with `fill`, so that it has at least one element.

    JAX refuses some ops on an axis that might be empty, as one of size `h // 2` might.
    """
    shape = list(x.shape)
    for axis in axes:
        shape[axis] = jax.core.max_dim(shape[axis], 1) if is_symbolic(shape[axis]) else shape[axis]
    return resized(x, shape, fill)


def resized(x: jax.Array, shape: Sequence[int], fill: float = 0) -> jax.Array:
    """`x`, padded or cropped at the end of each axis."""
    if x.shape == tuple(shape):
        return x
    return lax.pad(x, np.array(fill, x.dtype), [(0, n - m, 0) for m, n in zip(x.shape, shape, strict=True)])
