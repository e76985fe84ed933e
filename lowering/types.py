"""How element types are held: inside a model as the file says, and for the caller as JAX's x64 allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import Array, DType
from onnx2jax.lowering.sub_byte import CARRIERS

X64_ADVICE = "Turn on 64-bit types with jax.config.update('jax_enable_x64', True)"


def edge_dtype(dtype: DType) -> DType:
    """The type that a caller sees. 64-bit types narrow unless x64 is on, and those below a byte widen."""
    return CARRIERS[dtype] if dtype in CARRIERS else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def is_wide(dtype: DType) -> bool:
    """Whether JAX computes in this type only with x64 on."""
    return dtype.kind in "iufc" and dtype.itemsize == (16 if dtype.kind == "c" else 8)


def misfit(array: Array, dtype: DType) -> int | None:
    """An element of an integer array that `dtype` cannot hold, if there is one."""
    low, high = dtypes.finite_range(dtype)
    ends = (int(array.min()), int(array.max())) if array.size else ()
    return next((end for end in ends if not low <= end <= high), None)


def narrowed(array: Array, dtype: DType) -> Array:
    """Converts a constant to `dtype`. The largest double, an exporter's "no limit", stays finite."""
    if array.dtype == dtypes.FLOAT64 and dtype.itemsize < 8:
        is_limit = np.abs(array) == np.finfo(array.dtype).max
        array = np.where(is_limit, np.clip(array, *dtypes.finite_range(dtype)), array)
    with np.errstate(over="ignore"):
        return np.asarray(array).astype(dtype, copy=False)


def whole(array: jax.Array | Array) -> jax.Array | Array:
    """Puts a 64-bit NumPy array on the device, since `jit` would narrow it but keeps a JAX array's type."""
    if not isinstance(array, np.ndarray) or not is_wide(array.dtype):
        return array
    with jax.enable_x64(True), jax.core.eval_context():
        result: jax.Array = jax.device_put(array)
        return result


def enter(array: ArrayLike, held: DType) -> jax.Array:
    """Converts an argument of a program to the type that it is `held` in."""
    return convert(array if isinstance(array, jax.Array) else jnp.asarray(array), held)


def convert(x: jax.Array, dtype: DType) -> jax.Array:
    return x if x.dtype == dtype and not x.weak_type else lax.convert_element_type(x, dtype)
