"""Hypothesis profiles: `quick` is the default, and `--hypothesis-profile=long` tries 30 times as much."""

from collections import Counter

import jax
import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.models import reseed

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.explicit, Phase.generate],  # shrinking would compile hundreds of models
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile("long", settings.get_profile("quick"), max_examples=3000, derandomize=False)
settings.load_profile("quick")


@pytest.fixture
def fast_compilation():
    """LLVM's lowest optimisation level, for tests whose time goes into compiling. XLA's passes still run."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def pytest_collectstart():
    reseed()


def pytest_runtest_call():
    """A test gets the same random arrays whatever ran before it."""
    reseed()


def pytest_terminal_summary(terminalreporter):
    """Adds up the `tally` of each differential test, whichever process ran it."""
    total = Counter()
    for report in terminalreporter.getreports(""):
        if report.when == "teardown":
            total.update(dict(report.user_properties).get("tally", {}))
    for label, count in sorted(total.items()):
        terminalreporter.write_line(f"{count:>9,} {label}")
