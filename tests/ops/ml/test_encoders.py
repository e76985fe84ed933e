import itertools

import numpy as np
import pytest

import onnx2jax
from tests.models import f32
from tests.ops.ml.nodes import check_node, load_node, node, strings

LISTS = {"strings": ["b", "a", ""], "int64s": [7, -2, 3], "floats": [0.5, np.nan, -1.0]}
INPUTS = {
    "strings": strings([["a", "z"], ["", "b"]]),
    "int64s": np.array([[3, 0], [7, -2]]),
    "floats": f32([[np.nan, 2], [-1, 0.5]]),
}


@pytest.mark.parametrize(("keys", "values"), list(itertools.product(LISTS, repeat=2)))
def test_label_encoder(keys, values):
    encoder = node("LabelEncoder", **{f"keys_{keys}": LISTS[keys], f"values_{values}": LISTS[values]})
    check_node(encoder, INPUTS[keys], ml_opset=4)


@pytest.mark.parametrize("x", [INPUTS["strings"], np.array([2, 0, 3, -1])])
def test_label_encoder_1(x):
    default = {"default_int64": 9} if x.dtype == object else {"default_string": "?"}
    check_node(node("LabelEncoder", classes_strings=LISTS["strings"], **default), x, ml_opset=1)


@pytest.mark.parametrize("kind", ["strings", "int64s"])
def test_category_mapper(kind):
    check_node(
        node("CategoryMapper", cats_strings=LISTS["strings"], cats_int64s=LISTS["int64s"]), INPUTS[kind]
    )


@pytest.mark.parametrize("x", [INPUTS["strings"], INPUTS["int64s"], f32([3.7, -2.5, 1])])
def test_one_hot_encoder(x):
    kind = "strings" if x.dtype == object else "int64s"
    check_node(node("OneHotEncoder", **{f"cats_{kind}": LISTS[kind]}), x)


def test_nan_is_in_no_category():
    check_node(node("OneHotEncoder", cats_int64s=[0, 1]), f32([np.nan]), want=f32([[0, 0]]))


def test_unknown_categories_when_zeros_are_not_allowed():
    x = strings(["a", "z"])
    with pytest.raises(onnx2jax.InputError, match="'z' is not one of the categories"):
        load_node(node("OneHotEncoder", cats_strings=["a"], zeros=0), x)(x)
    x = np.float32([1, np.nan])
    with pytest.raises(onnx2jax.InputError, match="nan is not one of the categories"):
        load_node(node("OneHotEncoder", cats_int64s=[0, 1], zeros=0), x)(x)
