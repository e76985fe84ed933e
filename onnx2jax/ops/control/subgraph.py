"""What the operators that expand a subgraph share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce

from onnx2jax import core
from onnx2jax.core import DynamicShapeError, InvalidModelError, Item, ShapeError, TensorType, Undecided, Value

# What a subgraph may raise when it is expanded ahead of knowing that it will run.
SPECULATION_ERRORS = (Undecided, ShapeError, DynamicShapeError, InvalidModelError)


def truth(condition: Value) -> Value:
    """Checks that a condition is one boolean, and returns it as a scalar."""
    if condition.dtype != core.dtypes.BOOL or core.differ(condition.size, 1):
        raise ShapeError(f"a condition must be one boolean, not {condition}")
    return core.reshape(condition, ())


def all_hold(claims: Sequence[Value]) -> Value:
    return reduce(Value.__and__, claims) if claims else core.constant(True)


def either_type(a: TensorType, b: TensorType) -> TensorType:
    """A type that describes both `a` and `b`, with a new symbol where their sizes differ. For use at load."""
    if a.dtype != b.dtype or len(a.shape) != len(b.shape):
        raise Undecided(f"a value may be {a} or {b}")
    return TensorType(
        a.dtype, tuple(m if m == n else core.unknown_size() for m, n in zip(a.shape, b.shape, strict=True))
    )


@contextmanager
def iteration(index: Value | int) -> Iterator[None]:
    """Gives the random operators of a loop's body a stream of their own in iteration `index`."""
    scope = core.current_scope()

    def own(key: Value) -> Value:
        return core.fold_in(core.fold_in(key, scope.stream), index)

    seeded_key = None if scope.seeded_key is None else own(scope.seeded_key)
    with core.within(replace(scope, key=own(scope.key), seeded_key=seeded_key)):
        yield


def tensors(items: Sequence[Item]) -> list[Value]:
    values = [item for item in items if isinstance(item, Value)]
    if len(values) < len(items):
        raise ShapeError("a sequence, an optional or a map stands where a tensor is needed")
    return values
