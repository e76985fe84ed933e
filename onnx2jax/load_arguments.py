"""Checks the keyword arguments of `load`, and brings each into one form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.typing import DTypeLike

from onnx2jax.core import InputError, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.reader import OnnxGraph
from onnx2jax.rewrite.choice import Tuner
from onnx2jax.runtime.options import CustomOps, DeclaredShape

_PRECISIONS = ("highest", "high", "default", "float32", "tensorfloat32", "bfloat16")

Placement: TypeAlias = (
    jax.sharding.Sharding | Callable[[str, tuple[int, ...]], jax.sharding.Sharding | None] | None
)


def checked_outputs(outputs: Iterable[str] | None) -> tuple[str, ...] | None:
    if not isinstance(outputs, Iterable | None):
        raise InputError(f"outputs= takes a list of tensor names, not {type(outputs).__name__}")
    names = None if outputs is None else (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if names == ():
        raise InputError("outputs= is empty: name at least one tensor")
    return names


def checked_shapes(shapes: Mapping[str, Sequence[object]]) -> dict[str, DeclaredShape]:
    def size(name: str, given: object) -> int | str | None:
        if isinstance(given, int | np.integer):
            return int(given) if given >= 0 else None
        if isinstance(given, float):
            raise InputError(f'input_shapes["{name}"] holds {given}, but a size is an int, a name or None')
        return None if given is None else str(given)

    for name, shape in shapes.items():
        if not isinstance(shape, Sequence) or isinstance(shape, str):
            raise InputError(f'input_shapes["{name}"] must be a tuple of sizes, such as ("batch", 3)')
    return {name: tuple(size(name, given) for given in shape) for name, shape in shapes.items()}


def checked_bounds(bounds: Mapping[str, int]) -> dict[str, int]:
    for name, bound in bounds.items():
        if not isinstance(bound, int | np.integer) or isinstance(bound, bool) or bound < 0:
            raise InputError(f'bounds["{name}"] is {bound!r}, but must be an int that is not negative')
    return {str(name): int(bound) for name, bound in bounds.items()}


def checked_precision(precision: str | jax.lax.Precision | None) -> str | None:
    if precision is None:
        return None
    name = precision.name if isinstance(precision, jax.lax.Precision) else precision
    if str(name).lower() not in _PRECISIONS:
        raise InputError(f"precision={precision!r} is not one of {', '.join(_PRECISIONS)}")
    return name.lower()


def checked_dtype(dtype: DTypeLike | None) -> DType | None:
    if dtype is None:
        return None
    try:
        result: DType = np.dtype(dtype)
    except TypeError:
        result = dtypes.STRING
    if result not in dtypes.STANDARD_FLOATS:
        raise InputError(f"dtype={dtype!r} is not one of float16, bfloat16, float32 and float64")
    return result


def checked_custom_ops(custom_ops: CustomOps) -> CustomOps:
    for key, function in custom_ops.items():
        if not (isinstance(key, tuple) and len(key) == 2 and callable(function)):
            raise InputError(f"custom_ops maps (domain, name) to a function, not {key!r} to {function!r}")
    return {("" if domain == "ai.onnx" else domain, name): f for (domain, name), f in custom_ops.items()}


def checked_mode(training: bool | None) -> Callable[[OnnxGraph], OnnxGraph] | None:
    if training is None:
        return None
    from onnx2jax.surgery.training import mode_for

    return mode_for(training)


def tuner() -> Tuner:
    from onnx2jax.measuring import tuner

    return tuner.Tuner()


def checked_sharding(given: Placement, name: str, shape: tuple[int, ...]) -> jax.sharding.Sharding | None:
    """The sharding of one weight, or None for the default device."""
    sharding = given(name, shape) if callable(given) else given
    if not isinstance(sharding, jax.sharding.Sharding | None):
        raise InputError(f'sharding= gives {sharding!r} for "{name}", which is no jax.sharding.Sharding')
    try:
        _ = sharding and sharding.shard_shape(shape)
    except (ValueError, IndexError, AssertionError) as error:
        raise InputError(f'sharding= does not fit "{name}", of shape {list(shape)}: {error}') from None
    return sharding
