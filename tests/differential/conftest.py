from collections import Counter

import jax
import pytest


@pytest.fixture
def tally(request):
    """Counts of cases, which are printed at the end of the run."""
    counts = Counter()
    yield counts
    request.node.user_properties.append(("tally", dict(counts)))


@pytest.fixture
def fast_compilation():
    """XLA's lowest optimisation level, since compiling takes most of a case's time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
