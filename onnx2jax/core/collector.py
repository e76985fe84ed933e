"""Pauses Python's garbage collector while modules are imported, and graphs are built or traced."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uncollected() -> Iterator[None]:
    """Turns the garbage collector off inside the block.

    Such work makes many small objects, and each full collection that they set off visits every live object.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
