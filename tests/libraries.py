"""Libraries that use JAX's private modules break for a while when a release of JAX changes those."""

from contextlib import contextmanager

import jax
import pytest


@contextmanager
def skip_if_behind_jax():
    """Skips on a failed import from `jax._src`, which onnx2jax never makes. A missing library still fails."""
    try:
        yield
    except ImportError as error:
        if not (error.name or "").startswith("jax._src"):
            raise
        pytest.skip(f"a library has not caught up with JAX {jax.__version__}: {error}")
