import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import onnx2jax
from tests.models import assert_close, f32, normal
from tests.ops.ml.nodes import check_node, floats, load_node, node


def classifier(counts, probabilities=False, **changes):
    classes, total = len(counts), sum(counts)
    pairs = classes * (classes - 1) // 2
    attributes = {
        "classlabels_ints": [3 * i + 1 for i in range(classes)],
        "vectors_per_class": counts,
        "support_vectors": floats(total, 3),
        "coefficients": floats(classes - 1, total, seed=1),
        "rho": [rho / 9 for rho in floats(pairs, seed=2)],
        "kernel_type": "RBF",
        "kernel_params": [0.3, 0.0, 0.0],
        "prob_a": floats(pairs * probabilities, seed=3),
        "prob_b": floats(pairs * probabilities, seed=4),
    }
    return node("SVMClassifier", outputs="label y", **attributes | changes)


@pytest.mark.parametrize("one_class", [0, 1])
@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_regressor(kernel, one_class):
    vectors = {"n_supports": 5, "support_vectors": floats(5, 3), "coefficients": floats(5, seed=1)}
    kernel = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    check_node(node("SVMRegressor", rho=[0.2], one_class=one_class, **vectors, **kernel), normal(8, 3))


def test_without_support_vectors():
    attributes = {"rho": [0.2], "kernel_params": [0.0, 0.0, 0.0]}
    check_node(node("SVMRegressor", coefficients=floats(3), **attributes), normal(8, 3))
    attributes |= {"coefficients": floats(3, 3), "classlabels_strings": ["a", "b", "c"]}
    check_node(node("SVMClassifier", outputs="label y", **attributes), normal(8, 3))


def test_a_narrow_kernel_on_unscaled_features_stays_accurate():
    vectors = 1000 * normal(5, 3)
    attributes = {"n_supports": 5, "support_vectors": vectors.ravel().tolist(), "coefficients": floats(5)}
    regressor = node(
        "SVMRegressor", rho=[0.0], kernel_type="RBF", kernel_params=[1.0, 0.0, 0.0], **attributes
    )
    check_node(regressor, vectors + f32(0.25))


@pytest.mark.parametrize("probabilities", [False, True])
@pytest.mark.parametrize("counts", [[2, 3], [1, 4, 2, 3]])
def test_classifier(counts, probabilities):
    check_node(classifier(counts, probabilities), normal(20, 3))


def test_probabilities_under_transformations():
    x = normal(2, 4, 3)
    model = load_node(classifier([2, 2, 2], probabilities=True), x[0])
    assert_close(jax.vmap(model)(x)[1], np.stack([model(rows)[1] for rows in x]))
    check_grads(lambda x: model(x)[1], [x[0]], 1, ["rev"], atol=2e-2, rtol=2e-2, eps=1e-3)
    assert model(x[0, :0])[1].shape == (0, 3)


def test_lists_of_the_wrong_length():
    with pytest.raises(onnx2jax.InvalidModelError, match="rho has 1 elements, but must have 3"):
        load_node(classifier([2, 2, 2], rho=[0.0]), normal(2, 3))
