"""Fixtures that hide RE2's package, as if the `regex` extra were not installed."""

import sys

import pytest


@pytest.fixture
def without_re2(monkeypatch):
    monkeypatch.setitem(sys.modules, "re2", None)


@pytest.fixture(params=["with RE2", "without RE2"])
def either_package(request):
    if request.param == "without RE2":
        request.getfixturevalue("without_re2")
