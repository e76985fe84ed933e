"""Pads and crops concrete arrays.

NumPy does it where it can, since JAX compiles a program for each shape. An array on an accelerator gets such
a program all the same: a copy to the host would make every call wait for the device.
"""

from functools import partial
from operator import lt

import jax
import numpy as np

from onnx2jax.core.memory import aligned_on_heap
from onnx2jax.runtime.inputs import Tensor, is_on_accelerator
from onnx2jax.runtime.store import Store

_Shape = tuple[int, ...]
_RESIZERS = Store()  # owns the programs that resize on a device, which serve all models


def refitted(x: Tensor, shape: _Shape, *, through_host: bool = False) -> Tensor:
    """Crops the end of each axis, or extends it with zeros. A committed array stays where it is."""
    if x.shape == shape:
        return x
    is_split = isinstance(x, jax.Array) and not (x.is_fully_replicated and x.is_fully_addressable)
    if is_split or (not through_host and is_on_accelerator(x)):
        resize = _RESIZERS.compiled((x.shape, shape), lambda: jax.jit(partial(resized, shape)), lambda: 16)
        on_device: jax.Array = resize(x)
        return on_device
    corner = tuple(slice(min(pair)) for pair in zip(x.shape, shape, strict=True))
    result = aligned_on_heap(shape, x.dtype, zeroed=any(map(lt, x.shape, shape)))
    result[corner] = np.asarray(x)[corner]
    if not isinstance(x, jax.Array) or not x.committed:
        return result
    with jax.enable_x64(True):  # which keeps the type
        placed: jax.Array = jax.device_put(result, x.sharding)
        return placed


def cropped(x: Tensor, shape: _Shape, *, through_host: bool = False) -> jax.Array:
    y = refitted(x, shape, through_host=through_host)
    result: jax.Array = y if isinstance(y, jax.Array) else jax.device_put(y.copy() if y is x else y)
    return result


def resized(shape: _Shape, x: jax.Array) -> jax.Array:
    """Crops or extends an array in JAX, and so also under a trace."""
    amounts = [(0, new - old, 0) for old, new in zip(x.shape, shape, strict=True)]
    return jax.lax.pad(x, jax.numpy.zeros_like(x, shape=()), amounts)
