"""Pads and crops concrete arrays. NumPy does it, since JAX would compile a program for each shape."""

import jax
import numpy as np

from onnx2jax.runtime.inputs import Tensor


def is_sharded(x: Tensor) -> bool:
    """Such an array cannot be resized here."""
    return isinstance(x, jax.Array) and len(x.sharding.device_set) > 1


def refitted(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Cropped at the end of each axis, or extended with zeros. A committed array stays on its device."""
    if x.shape == shape:
        return x
    corner = tuple(slice(min(pair)) for pair in zip(x.shape, shape, strict=True))
    result = (np.empty if all(map(int.__ge__, x.shape, shape)) else np.zeros)(shape, x.dtype)
    result[corner] = np.asarray(x)[corner]
    return jax.device_put(result, *x.devices()) if isinstance(x, jax.Array) and x.committed else result


def cropped(x: Tensor, shape: tuple[int, ...]) -> jax.Array:
    y = refitted(x, shape)
    result: jax.Array = y if isinstance(y, jax.Array) else jax.device_put(y.copy() if y is x else y)
    return result
