"""A file whose weights are read apart gives what protobuf's parser gives for its bytes."""

import io

import ml_dtypes
import numpy as np
import pytest
from onnx import ModelProto, numpy_helper

import onnx2jax
from onnx2jax import InvalidModelError
from onnx2jax.reader import read_model
from onnx2jax.reader.wire import read_apart
from tests.models import build, normal


def outcome(source):
    try:
        model, arrays = read_model(source)
    except onnx2jax.Error as error:
        return type(error)
    return model.skeleton, {name: (x.dtype, x.shape, x.tobytes()) for name, x in arrays.items()}


def same_from_a_file(content, folder):
    (path := folder / "model.onnx").write_bytes(content)
    result = outcome(path)
    assert result == outcome(content)
    return result


def two_weights():
    return build("a = Add(x, b) y = MatMul(a, w)", {"x": normal(40)}, {"b": normal(40), "w": normal(40, 30)})


def test_only_large_weights_are_read_apart():
    model, raw = read_apart(io.BytesIO((proto := two_weights()).SerializeToString()))
    assert list(raw) == [1] and raw[1].tobytes() == proto.graph.initializer[1].raw_data
    proto.graph.initializer[1].ClearField("raw_data")
    assert model == proto


@pytest.mark.parametrize("dtype", [bool, np.int64, np.complex64, ml_dtypes.bfloat16, ml_dtypes.int4])
def test_types(dtype, tmp_path):
    proto, weight = two_weights(), (np.arange(9001) % 7).astype(dtype)
    proto.graph.initializer.append(numpy_helper.from_array(weight, "v"))
    assert same_from_a_file(proto.SerializeToString(), tmp_path)[1]["v"] == (dtype, (9001,), weight.tobytes())


def test_a_graph_in_two_parts_is_merged(tmp_path):
    first, second = two_weights(), ModelProto()
    second.graph.initializer.append(numpy_helper.from_array(normal(2000), "v"))
    _, arrays = same_from_a_file(first.SerializeToString() + second.SerializeToString(), tmp_path)
    assert list(arrays) == ["b", "w", "v"]


@pytest.mark.parametrize("spare", [1, 4])
def test_data_of_the_wrong_length_is_refused(spare, tmp_path):
    proto = two_weights()
    proto.graph.initializer[1].raw_data += bytes(spare)
    assert same_from_a_file(proto.SerializeToString(), tmp_path) is InvalidModelError


def test_damaged_files(tmp_path):
    content, rng = (proto := two_weights()).SerializeToString(), np.random.default_rng(0)
    data = content.index(proto.graph.initializer[1].raw_data)
    for place in (*range(1, 80), *range(data - 30, data + 2), *range(len(content) - 20, len(content))):
        same_from_a_file(content[:place], tmp_path)
        same_from_a_file(content[:place] + rng.bytes(1) + content[place + 1 :], tmp_path)
