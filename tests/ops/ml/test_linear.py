import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, integers, normal
from tests.ops.ml.nodes import check_node, floats, load_node, node


@pytest.mark.parametrize("intercepts", [[], floats(2)])
@pytest.mark.parametrize("shape", [(5, 3), (3,), (0, 3)])
def test_regressor(shape, intercepts):
    check_node(
        node("LinearRegressor", coefficients=floats(6), intercepts=intercepts, targets=2), normal(*shape)
    )


@pytest.mark.parametrize("x", [normal(9, 2), integers(-4, 4, 9, 2)], ids=["floats", "integers"])
@pytest.mark.parametrize(
    "labels", [{"classlabels_ints": [4, 2, 9]}, {"classlabels_strings": ["a", "b", "c"]}]
)
def test_classifier(x, labels):
    attributes = {"coefficients": floats(6), "intercepts": floats(3), "post_transform": "SOFTMAX"}
    check_node(node("LinearClassifier", outputs="label y", **attributes, **labels), x)


@pytest.mark.parametrize("post_transform", ["NONE", "LOGISTIC"])
def test_one_score_for_two_classes(post_transform):
    attributes = {"coefficients": floats(3), "intercepts": [0.1], "classlabels_ints": [5, 7]}
    classifier = node("LinearClassifier", outputs="label y", post_transform=post_transform, **attributes)
    check_node(classifier, normal(9, 3))


def test_gradient():
    x = normal(2, 3)
    model = load_node(node("LinearRegressor", coefficients=[1.0, 2.0, 3.0]), x)
    assert_close(jax.grad(lambda x: model(x).sum())(x), np.tile([1.0, 2.0, 3.0], (2, 1)))


def test_the_wrong_number_of_features():
    with pytest.raises(onnx2jax.ShapeError, match="4 is not 3"):
        load_node(node("LinearRegressor", coefficients=floats(3)), normal(2, 4), symbolic=False)


@pytest.mark.parametrize(("count", "scores"), [(6, 2), (5, 1)])
def test_spare_coefficients_are_ignored(count, scores):
    weights = {"coefficients": floats(count), "intercepts": floats(scores)}
    check_node(node("LinearClassifier", outputs="label y", classlabels_ints=[5, 7], **weights), normal(9, 2))
    check_node(node("LinearRegressor", targets=scores, **weights), normal(9, 2))
