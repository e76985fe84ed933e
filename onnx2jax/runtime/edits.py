"""Hands a tensor to a user's function between two steps, and checks what comes back."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

from onnx2jax.core import InputError, dtypes
from onnx2jax.lowering import Context, sub_byte
from onnx2jax.reader import Declared
from onnx2jax.runtime.inputs import Tensor, as_array, converted, protected
from onnx2jax.runtime.plan import Edit

EditFunction: TypeAlias = Callable[[jax.Array], object]
Chains: TypeAlias = Mapping[str, Sequence[EditFunction]]  # the functions that each tensor goes through


def edited(edit: Edit, chains: Chains, array: Tensor, context: Context) -> Tensor:
    for function in chains[edit.name]:
        array = _applied(edit, function, array, context)
    return array


def _applied(edit: Edit, function: Callable[..., object], array: Tensor, context: Context) -> Tensor:
    """Calls the function, and converts its result as an input. Its sizes may change, but not its rank."""
    name, dtype = edit.name, edit.dtype
    if dtype == dtypes.STRING:
        array = array.copy()  # which the function may change in place
    elif isinstance(array, np.ndarray):
        array = jax.numpy.asarray(array)
    given = function(sub_byte.exposed(array, dtype) if dtype in sub_byte.CARRIERS else array)
    if given is None:
        raise InputError(f'the edit of "{name}" returned None, but must return the tensor to go on with')
    try:
        result = converted(name, as_array(Declared(name, dtype=dtype), given), dtype, context)
    except InputError as error:
        raise InputError(f"the result of the edit of {str(error).removeprefix('input ')}") from None
    if result.ndim != array.ndim:
        raise InputError(
            f'the edit of "{name}" got shape {list(array.shape)} and returned {list(result.shape)}, but must '
            "keep the number of axes. To fill the tensor with a value, use jnp.broadcast_to(value, x.shape)"
        )
    return protected(result, can_wait=False)[0]
