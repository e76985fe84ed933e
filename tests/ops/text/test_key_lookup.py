import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import f32, integers
from tests.ops.ml.nodes import check_node, load_node, node, strings


@pytest.mark.parametrize("count", [1, 8, 3000])
def test_every_key_and_every_gap_is_found(count):
    keys = (2 * np.random.default_rng(0).permutation(count)).tolist()
    x = np.arange(-2, 2 * count + 2)
    model = check_node(node("LabelEncoder", keys_int64s=keys, values_int64s=list(range(count))), x)
    np.testing.assert_array_equal(jax.vmap(model)(x[:, None])[:, 0], model(x))


@pytest.mark.parametrize("x", [np.array([4, 4]), strings(["a", "a"]), f32([np.nan, np.nan])])
def test_the_last_of_repeated_keys_wins(x):
    check_node(
        node("LabelEncoder", keys_tensor=x, values_int64s=[1, 2]), x, ml_opset=4, want=np.array([2, 2])
    )


def test_keys_of_another_type():
    with pytest.raises(onnx2jax.ShapeError, match="keys of type string"):
        load_node(node("LabelEncoder", keys_strings=["a"], values_int64s=[1]), integers(0, 3, 2))
