"""Returns to the system the memory that compiling a program and packing its weights have left free."""

import ctypes
import gc
import platform


def trim_heap() -> None:
    """Releases the heap's free pages. glibc keeps them for the thread that freed them, which is now idle."""
    gc.collect(0)  # JAX lets go of the NumPy arrays that it had adopted only at a collection or a call
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
