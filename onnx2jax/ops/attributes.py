"""Checks of attributes: element types, and the lists in which some operators keep their data."""

from collections.abc import Sequence, Sized

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError
from onnx2jax.core.dtypes import FLOAT32, INT64, STANDARD_FLOATS, STRING, Array, DType, from_onnx


def stash_dtype(stash_type: int) -> DType:
    """The type that a `stash_type` attribute names. Some exporters write 0 for the default, float32."""
    return from_onnx(stash_type) if stash_type else FLOAT32


def as_float_type(name: str, dtype: DType) -> DType:
    """Returns `dtype`, after refusing any that is not a float of 16, 32 or 64 bits."""
    core.check_choice(name, dtype.name, [known.name for known in STANDARD_FLOATS])
    return dtype


def one_of(**lists: Sequence[object] | Array | None) -> Array:
    """The one of these alternative attributes that is set, as a vector of its own type."""
    arrays = (items.ravel() if isinstance(items, np.ndarray) else items for items in lists.values())
    given = [items for items in arrays if items is not None and len(items)]
    if len(given) != 1:
        raise InvalidModelError(f"exactly one of {', '.join(lists)} must be set")
    (items,) = given
    if isinstance(items, np.ndarray):
        return items
    return np.array(items, {str: STRING, float: FLOAT32}.get(type(items[0]), INT64))


def check_length(name: str, items: Sized, *lengths: int) -> None:
    if len(items) not in lengths:
        raise InvalidModelError(
            f"{name} has {len(items)} elements, but must have {' or '.join(map(str, lengths))}"
        )


def check_parallel(**lists: Sized) -> None:
    """Refuses lists of different lengths, where each must have an entry for the same things."""
    length = len(next(iter(lists.values())))
    for name, items in lists.items():
        check_length(name, items, length)


def as_indices(name: str, items: Sequence[int] | Array, count: float = np.inf) -> Array:
    """An attribute as an array of indices, after checking that they lie in [0, count)."""
    indices = np.asarray(items, INT64)
    wrong = indices[(indices < 0) | (indices >= count)]
    if wrong.size:
        raise InvalidModelError(f"{name} holds {wrong[0]}, which is outside [0, {count})")
    return indices


def as_matrix(name: str, items: Sequence[float], rows: int) -> Array:
    if rows < 1 or not items or len(items) % rows:
        raise InvalidModelError(f"the {len(items)} elements of {name} do not make {rows} rows")
    return np.array(items).reshape(rows, -1)
