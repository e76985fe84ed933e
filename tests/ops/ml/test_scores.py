import jax
import numpy as np
import pytest

from tests.models import assert_close, f32
from tests.ops.ml.nodes import check_node, load_node, node


def identity(post_transform, size=3):
    coefficients = np.eye(size).ravel().tolist()
    return node("LinearRegressor", coefficients=coefficients, targets=size, post_transform=post_transform)


@pytest.mark.parametrize("post_transform", ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"])
def test_transforms(post_transform):
    check_node(identity(post_transform), f32([[0.1, 0, 0.9], [0.3, 0.999, 0.001]]), tolerance=1e-4)


def test_a_single_score_is_transformed_too():
    check_node(identity("LOGISTIC", 1), f32([[0], [np.log(3)]]), want=f32([[0.5], [0.75]]))


def test_probit_is_smooth_at_one_half_and_infinite_at_the_ends():
    x = f32([[0.5], [0.501]])
    model = load_node(identity("PROBIT", 1), x)
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.full((2, 1), np.sqrt(2 * np.pi)), 1e-3)
    assert_close(model(f32([[0], [1]])), f32([[-np.inf], [np.inf]]))
