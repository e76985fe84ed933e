import sys

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnx2jax
from onnx2jax import InvalidModelError, UnsupportedError
from onnx2jax.reader.codebooks import codebook
from tests.models import build, f32


def holding(tensor):
    model = build("y = Identity(w)", {})
    (model.graph.initializer if isinstance(tensor, TensorProto) else model.graph.sparse_initializer).append(
        tensor
    )
    return model


def sparse(values, indices, shape):
    tensors = numpy_helper.from_array(f32(values), "w"), numpy_helper.from_array(np.array(indices))
    return holding(helper.make_sparse_tensor(*tensors, shape))


@pytest.mark.parametrize(
    "fields",
    [
        {"data_type": TensorProto.FLOAT, "dims": [3], "float_data": [1, 2]},
        {"data_type": TensorProto.FLOAT, "dims": [3], "raw_data": bytes(16)},
        {"data_type": TensorProto.FLOAT, "dims": [-1], "raw_data": bytes(16)},
        {"data_type": TensorProto.FLOAT, "dims": [2**40]},
        {"data_type": TensorProto.INT4, "dims": [8], "raw_data": bytes(2)},
        {"data_type": TensorProto.UINT2, "dims": [2**40], "int32_data": [1]},
        {"data_type": TensorProto.STRING, "dims": [2], "string_data": [b"one"]},
        {"data_type": 0},
        {"data_type": 999},
    ],
)
def test_a_damaged_tensor_is_named(fields):
    with pytest.raises(InvalidModelError, match='tensor "w"'):
        onnx2jax.load(holding(TensorProto(name="w", **fields)))


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers(indices):
    assert onnx2jax.load(sparse([7, 8], indices, [2, 3]))().tolist() == [[0, 7, 0], [0, 0, 8]]


@pytest.mark.parametrize(("values", "indices"), [([7], [6]), ([7], [-1]), ([7], [0, 1]), ([7], [[0, 3]])])
def test_a_damaged_sparse_tensor(values, indices):
    with pytest.raises(InvalidModelError, match='sparse tensor "w"'):
        onnx2jax.load(sparse(values, indices, [2, 3]))


def test_without_the_codebooks_of_onnx_only_their_formats_are_refused(monkeypatch):
    def packed(format_, size, count):
        node = f'y = DequantizePacked<format="gguf:{format_}", shape=[{count}]>(x)'
        return build(node, {"x": np.zeros(size, np.uint8)}, opset=29)

    assert onnx2jax.load(packed("iq2_xxs", 66, 256)).outputs[0].shape == (256,)
    monkeypatch.setitem(sys.modules, "onnx.reference.ops._gguf_codebooks", None)
    codebook.cache_clear()
    with pytest.raises(UnsupportedError, match=r"DequantizePacked.*gguf:iq2_xxs"):
        onnx2jax.load(packed("iq2_xxs", 66, 256))
    assert onnx2jax.load(packed("q8_0", 34, 32)).outputs[0].shape == (32,)
