"""Has XLA compile quickly, for tests whose time goes into compiling. Its passes on the graph still run."""

import os
from contextlib import contextmanager

import jax
import pytest

# XLA's older code generator takes a third of the time, but only JAX 0.10 has it. XLA keeps a flag's last
# value, so the default is spelled out too. The older one casts a tiny negative number to NaN in the `fnuz`
# types, so tests of those must compile as users do.
_HAS_OLDER_GENERATOR = jax.__version_info__ < (0, 11)
_DEFAULT = "--xla_flags_reset=true --xla_cpu_use_fusion_emitters=true" if _HAS_OLDER_GENERATOR else ""
_FAST = "--xla_cpu_use_fusion_emitters=false" if _HAS_OLDER_GENERATOR else ""


def _joined(*flags):
    """XLA takes a value that starts with a space for a file's name, and aborts."""
    return " ".join(flags).strip()


def allow_changing_flags():
    """XLA reads its flags once, unless it is told at that time to read them for each program."""
    os.environ["XLA_FLAGS"] = _joined(_DEFAULT, os.environ.get("XLA_FLAGS", ""))


@contextmanager
def compiling_fast():
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    try:
        # `mock.patch.dict` would rebuild the whole environment, under threads of XLA that may still read it.
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XLA_FLAGS", _joined(os.environ.get("XLA_FLAGS", ""), _FAST))
            yield
    finally:
        jax.config.update("jax_disable_most_optimizations", before)
