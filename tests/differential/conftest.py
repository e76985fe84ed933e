"""The tests run in rounds, each from its own seed. `--rounds` and `--seed` choose them."""

from collections import Counter

import pytest


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("seed", "rounds"))
        metafunc.parametrize("seed", range(first, first + count), ids="seed{}".format)


@pytest.fixture
def tally(request):
    """Counts of cases, which are printed at the end of the run."""
    counts = Counter()
    yield counts
    request.node.user_properties.append(("tally", dict(counts)))
