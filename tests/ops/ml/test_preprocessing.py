import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import check, f32, integers, normal
from tests.ops.ml.nodes import check_node, floats, load_node, node, strings


@pytest.mark.parametrize("x", [normal(4), normal(2, 3, 4), strings([["a", "b", "c", "d"]])])
@pytest.mark.parametrize("indices", [2, [[3], [0]]])
def test_array_feature_extractor(x, indices):
    check([node("ArrayFeatureExtractor", "x i")], {"x": x, "i": np.array(indices)})


def test_binarizer_of_integers():
    check_node(node("Binarizer", threshold=-0.5), np.array([-1, 0, 1]), want=np.array([0, 1, 1]))


def test_feature_vectorizer_cuts_and_pads():
    inputs = {"a": integers(0, 9, 2, 3), "b": integers(0, 9, 2, 2, 2)}
    check([node("FeatureVectorizer", "a b", inputdimensions=[2, 6])], inputs)


@pytest.mark.parametrize("values", [[9.0], [7.0, 8.0, 9.0]])
@pytest.mark.parametrize("replaced", [np.nan, 1.0])
def test_imputer(values, replaced):
    imputer = node("Imputer", imputed_value_floats=values, replaced_value_float=replaced)
    check_node(imputer, f32([[1, np.nan, 2], [np.nan, 3, 1]]))


def test_imputer_of_integers():
    check_node(
        node("Imputer", imputed_value_int64s=[7, 8], replaced_value_int64=-1), np.array([[-1, 2], [0, -1]])
    )


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizer(norm):
    x = f32([[1, -5, 2], [0, 0, 0], [-1, -2, -4], [-3, 0, -1]])
    model = check_node(node("Normalizer", norm=norm), x)
    assert np.isfinite(jax.grad(lambda x: model(x).sum())(x)).all()
    check_node(node("Normalizer", norm=norm), np.array([3, 4]))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("x", [normal(2, 3), integers(0, 9, 3)], ids=["floats", "integers"])
def test_scaler(x, count):
    check_node(node("Scaler", offset=floats(count), scale=floats(count, seed=1)), x)


def test_a_list_that_fits_no_features():
    with pytest.raises(onnx2jax.ShapeError, match="one per feature"):
        load_node(node("Scaler", offset=floats(3), scale=floats(3)), normal(2, 1), symbolic=False)
