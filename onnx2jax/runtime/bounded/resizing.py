"""Pads and crops concrete arrays. NumPy does it, since JAX would compile a program for each shape."""

from math import prod
from operator import lt

import jax
import numpy as np

from onnx2jax.core.dtypes import Array, DType
from onnx2jax.runtime.inputs import Tensor

_ALIGNMENT = 64  # bytes


def refitted(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Cropped at the end of each axis, or extended with zeros. A committed array stays on its device."""
    if x.shape == shape:
        return x
    corner = tuple(slice(min(pair)) for pair in zip(x.shape, shape, strict=True))
    result = _aligned(shape, x.dtype, zeroed=any(map(lt, x.shape, shape)))
    result[corner] = np.asarray(x)[corner]
    return jax.device_put(result, *x.devices()) if isinstance(x, jax.Array) and x.committed else result


def cropped(x: Tensor, shape: tuple[int, ...]) -> jax.Array:
    y = refitted(x, shape)
    result: jax.Array = y if isinstance(y, jax.Array) else jax.device_put(y.copy() if y is x else y)
    return result


def _aligned(shape: tuple[int, ...], dtype: DType, *, zeroed: bool) -> Array:
    """On a CPU, JAX uses such an array in place, which saves a copy."""
    size = prod(shape) * dtype.itemsize
    room = (np.zeros if zeroed else np.empty)(size + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _ALIGNMENT)
