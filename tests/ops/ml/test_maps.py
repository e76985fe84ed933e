import numpy as np
import pytest
from onnx import TensorProto, helper

import onnx2jax
from tests.models import assert_close, build, normal, onnxruntime
from tests.ops.ml.nodes import load_node, node

FLOAT, INT64, STRING = TensorProto.FLOAT, TensorProto.INT64, TensorProto.STRING


def from_map(node, key, value):
    model = build([node], {})
    map_type = helper.make_map_type_proto(key, helper.make_tensor_type_proto(value, []))
    model.graph.input.append(helper.make_value_info("x", map_type))
    return model


def check_map(model, x):
    assert_close(onnx2jax.load(model)(x), onnxruntime(model, {"x": x})[0])


@pytest.mark.parametrize("labels", [{"classlabels_int64s": [4, 2]}, {"classlabels_strings": ["b", "a"]}])
@pytest.mark.parametrize("shape", [(3, 2), (2,), (0, 2)])
def test_zip_map(shape, labels):
    x = normal(*shape)
    model = build([node("ZipMap", **labels)], {"x": x})
    assert onnx2jax.load(model)(x) == onnxruntime(model, {"x": x})[0]


def test_zip_map_needs_a_key_for_each_column():
    with pytest.raises(onnx2jax.ShapeError):
        load_node(node("ZipMap", classlabels_int64s=[1, 2]), normal(2, 3), symbolic=False)


def test_dict_vectorizer():
    model = from_map(node("DictVectorizer", string_vocabulary=["a", "c", "b"]), STRING, FLOAT)
    check_map(model, {"b": 2.0, "a": 4.0, "other": 1.0})
    model = from_map(node("DictVectorizer", int64_vocabulary=[5, 1]), INT64, STRING)
    assert onnx2jax.load(model)({1: "one"}).tolist() == [["", "one"]]


@pytest.mark.parametrize("cast_to", ["TO_FLOAT", "TO_INT64", "TO_STRING"])
@pytest.mark.parametrize("form", ["DENSE", "SPARSE"])
def test_cast_map(form, cast_to):
    check_map(
        from_map(node("CastMap", cast_to=cast_to, map_form=form, max_map=5), INT64, FLOAT), {3: 2.5, 1: -1.0}
    )


def test_cast_map_of_strings():
    model = onnx2jax.load(from_map(node("CastMap"), INT64, STRING))
    assert_close(model({1: "2.5", 0: "1e3"}), np.array([[1000, 2.5]]))
    with pytest.raises(onnx2jax.InputError, match="cannot cast"):
        model({1: "two"})
