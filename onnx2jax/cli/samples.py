"""Inputs made up from a model's signature."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from onnx2jax.core import Dim, InputError, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.runtime.program import check_names
from onnx2jax.runtime.specs import TensorSpec

DEFAULT_SIZE = 64  # survives the five halvings of a convolutional net
_SEQUENCE_LENGTH = 2
_MAX_ELEMENTS = 2**40  # more than any memory holds


def free_axes(specs: Sequence[TensorSpec]) -> list[tuple[TensorSpec, int, str]]:
    """Each input's axes of no fixed size, with their symbols."""
    return [
        (spec, axis, str(size))
        for spec in specs
        for axis, size in enumerate(spec.shape or ())
        if isinstance(size, Dim)
    ]


def known_sizes(
    specs: Sequence[TensorSpec], dims: Mapping[str, int], given: Mapping[str, object]
) -> dict[str, int]:
    """The sizes that `dims` states, and those that the `given` inputs imply."""
    axes = free_axes(specs)
    check_names("the inputs have no free axis", dims, dict.fromkeys(symbol for _, _, symbol in axes))
    sizes = dict(dims)
    for spec, axis, symbol in axes:
        array = given.get(spec.name)
        if isinstance(array, np.ndarray) and array.ndim == len(spec.shape or ()):
            if dims.get(symbol, array.shape[axis]) != array.shape[axis]:
                raise InputError(
                    f'{symbol}={dims[symbol]}, but in input "{spec.name}" that axis is {array.shape[axis]}'
                )
            sizes.setdefault(symbol, array.shape[axis])
    return sizes


def all_sizes(specs: Sequence[TensorSpec], known: Mapping[str, int]) -> dict[str, int]:
    """A size for every free axis. A batch is 1, and an axis named like "past + seq" is that sum."""
    axes = free_axes(specs)
    named = {symbol for _, _, symbol in axes if "batch" in symbol.lower()}
    batches = named or {symbol for spec, axis, symbol in axes if axis == 0 and len(spec.shape or ()) > 1}
    sizes = {symbol: known.get(symbol, 1 if symbol in batches else DEFAULT_SIZE) for _, _, symbol in axes}
    for symbol in [symbol for symbol in sizes if symbol not in known]:
        terms = [term.strip() for term in symbol.split("+")]
        if all(term in sizes or term.isdecimal() for term in terms):
            sizes[symbol] = sum(sizes[term] if term in sizes else int(term) for term in terms)
    return sizes


def shape_at(spec: TensorSpec, sizes: Mapping[str, int]) -> tuple[int, ...]:
    if spec.shape is None or spec.dtype is None or spec.kind == "map":
        raise InputError(f"the file says too little to make up input {spec}")
    return tuple(size.evaluate(sizes) if isinstance(size, Dim) else size for size in spec.shape)


def generate(specs: Sequence[TensorSpec], sizes: Mapping[str, int], seed: int = 0) -> dict[str, object]:
    """A value for each input but the optional ones. `sizes` is from `all_sizes`."""
    rng = np.random.default_rng(seed)
    return {
        spec.name: [_tensor(spec, sizes, rng) for _ in range(_SEQUENCE_LENGTH)]
        if spec.kind == "sequence"
        else _tensor(spec, sizes, rng)
        for spec in specs
        if spec.kind != "optional"
    }


def _tensor(spec: TensorSpec, sizes: Mapping[str, int], rng: np.random.Generator) -> Array:
    """A generated value for one input.

    Integers are 0 or 1, which index nearly any table. Masks and lengths are all 1, so nothing is empty.
    """
    shape, dtype = shape_at(spec, sizes), spec.dtype
    assert dtype is not None
    if math.prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
        raise InputError(f'cannot generate input "{spec.name}": the shape {list(shape)} is too large')
    if dtype == dtypes.STRING:
        return np.array(rng.choice(["red", "green", "blue"], shape), object)
    is_whole = dtype == dtypes.BOOL or dtypes.is_integer(dtype)
    if "mask" in spec.name.lower() or (is_whole and len(shape) <= 1):
        return np.ones(shape, dtype)
    return np.asarray(rng.integers(0, 2, shape) if is_whole else rng.standard_normal(shape)).astype(dtype)
