"""A user gets an operator's crash as an `onnx2jax.Error`. A test must not take it for a refusal."""

import pytest

from onnx2jax.expand import nodes

explain_to_user = nodes.explain_crash

# It is no `Exception`, so neither a test that expects an error nor the speculation in If swallows it.
Crash = pytest.fail.Exception


def _raise(node, error):
    raise Crash(f"{node} crashed with {error!r}: give it a check, or mend it") from error


def fail_on_crashes():
    nodes.explain_crash = _raise
