"""Makes arrays on the host that JAX on a CPU can adopt without a copy."""

import ctypes
import math
import mmap
import sys

import numpy as np

from onnx2jax.core.dtypes import Array, DType

ALIGNMENT = 64  # bytes
_OWN_PAGES = 2**18  # bytes
_MADV_HUGEPAGE, _MADV_POPULATE_WRITE = 14, 23  # on Linux
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def aligned_on_heap(shape: tuple[int, ...], dtype: DType, *, zeroed: bool) -> Array:
    """A new array on the heap, whose pages a later one can use again."""
    room = (np.zeros if zeroed else np.empty)(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % ALIGNMENT)


def aligned_zeros(shape: tuple[int, ...], dtype: DType) -> Array:
    """Zeros that are about to be filled. Many get pages of their own, which go back to the system when freed.

    Those pages are all made at once, in half the time that a fault on each would take.
    """
    if (size := math.prod(shape) * dtype.itemsize) < _OWN_PAGES:
        return aligned_on_heap(shape, dtype, zeroed=True)
    array = np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    if _LIBC:  # unlike `mmap.madvise`, this lets other threads run
        for advice in (_MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
            _LIBC.madvise(ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(size), advice)
    return array


def aligned_copy(array: Array) -> Array:
    copy = aligned_zeros(array.shape, array.dtype)
    copy[...] = array
    return copy
