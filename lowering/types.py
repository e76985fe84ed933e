"""How ONNX's element types are held at run time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from onnx2jax.core import UnsupportedError, dtypes
from onnx2jax.core.dtypes import Array, DType
from onnx2jax.lowering.sub_byte import CARRIERS

X64_ADVICE = "Turn on 64-bit types with jax.config.update('jax_enable_x64', True)"

# Exporters write "no limit" as an int64 near the end of its range.
_SENTINEL = 2**62


def runtime_dtype(dtype: DType) -> DType:
    """64-bit types narrow unless the user has turned x64 on, and those below a byte widen."""
    return CARRIERS[dtype] if dtype in CARRIERS else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def misfit(array: Array, dtype: DType) -> int | None:
    """An element of an integer array that `dtype` cannot hold, if there is one."""
    low, high = dtypes.finite_range(dtype)
    ends = (int(array.min()), int(array.max())) if array.size else ()
    return next((end for end in ends if not low <= end <= high), None)


def narrowed(array: Array, dtype: DType) -> Array:
    """A constant in its run-time type. Sentinels stay extreme; another value that does not fit is refused."""
    if array.dtype.itemsize == 8 and dtype.itemsize < 8 and array.dtype.kind in "iuf":
        low, high = dtypes.finite_range(dtype)
        if array.dtype.kind == "f":
            array = np.where(np.abs(array) == np.finfo(array.dtype).max, np.clip(array, low, high), array)
        else:
            ordinary = array[np.abs(array.astype(np.float64)) < _SENTINEL]
            if (value := misfit(ordinary, dtype)) is not None:
                raise UnsupportedError(f"the constant {value} needs more than 32 bits. {X64_ADVICE}")
            array = np.clip(array, low, high)
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(dtype, copy=False)


def enter(array: ArrayLike, held: DType) -> jax.Array:
    """An argument of a program, as the type it is `held` in."""
    return convert(jnp.asarray(array), held)


def convert(x: jax.Array, dtype: DType) -> jax.Array:
    return x if x.dtype == dtype and not x.weak_type else lax.convert_element_type(x, dtype)
