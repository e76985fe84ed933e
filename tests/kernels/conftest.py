import numpy as np
import pytest


def pytest_generate_tests(metafunc):
    """Each round of a test draws other shapes. `make fuzz` runs many."""
    if "rng" in metafunc.fixturenames:
        first, rounds = map(metafunc.config.getoption, ("seed", "rounds"))
        seeds = range(first, first + rounds)
        metafunc.parametrize("rng", seeds, ids=[f"seed{seed}" for seed in seeds], indirect=True)


@pytest.fixture
def rng(request):
    return np.random.default_rng([request.param, *request.node.name.encode()])
