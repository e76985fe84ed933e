"""The suite's options. Hypothesis has a `quick` profile, and `long` tries 30 times as much."""

import gc
from collections import Counter
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, Phase, settings

from tests.compilation import allow_changing_flags, compiling_fast
from tests.crashes import fail_on_crashes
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


@pytest.fixture(autouse=True)
def _compilation(request):
    """Most of the suite's time is XLA's, so a test compiles as users do only if it or `--as-users` asks."""
    mark = request.node.get_closest_marker("as_users")
    if mark and mark.args:
        mark = request.getfixturevalue("seed") % 10 == mark.args[0]
    with nullcontext() if mark or request.config.getoption("as_users") else compiling_fast():
        yield


def pytest_addoption(parser):
    parser.addoption("--as-users", action="store_true", help="compile with all of XLA's optimisations")
    parser.addoption("--rounds", type=int, default=1, help="of the differential tests, 1,000 cases each")
    parser.addoption("--seed", type=int, default=0, help="of the first round of the differential tests")


def pytest_configure():
    allow_changing_flags()
    fail_on_crashes()


def pytest_collectstart():
    reseed()


def pytest_runtest_call():
    """A test gets the same random arrays whatever ran before it."""
    reseed()


def pytest_runtest_logfinish():
    """Hides what a test leaves behind from the collector, which would walk all of it in each later test."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """Adds up the `tally` of each differential test, whichever process ran it."""
    total = Counter()
    for report in terminalreporter.getreports(""):
        if report.when == "teardown":
            total.update(dict(report.user_properties).get("tally", {}))
    for label, count in sorted(total.items()):
        terminalreporter.write_line(f"{count:>9,} {label}")
