import pytest

from tests.libraries import skip_if_behind_jax


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("from jax._src.tree_util import gone", pytest.skip.Exception),
        ("import jax._src.gone", pytest.skip.Exception),
        ("from jax.tree_util import gone", ImportError),
        ("from onnx2jax import gone", ImportError),
        ("import a_library_that_is_not_installed", ImportError),
    ],
)
def test_only_a_private_import_from_jax_is_skipped(statement, outcome):
    with pytest.raises((ImportError, pytest.skip.Exception)) as caught, skip_if_behind_jax():
        exec(statement)
    assert isinstance(caught.value, outcome)
