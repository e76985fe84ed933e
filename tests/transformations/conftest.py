import pytest


@pytest.fixture(autouse=True)
def _compile_fast(fast_compilation):
    """These tests are about what JAX does with a model. Those in ops/ compile as users do."""
