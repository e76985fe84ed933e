import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, integers, normal

SHAPES = {"words": (9, 8), "places": (5, 8), "kinds": (2, 8), "g": (8,), "b": (8,)}


def embeddings():
    return {name: normal(*shape) for name, shape in SHAPES.items()}


@pytest.mark.parametrize(
    "operands", ['ids, "", words, places, "", g, b', "ids, segments, words, places, kinds, g, b, mask, at"]
)
def test_embed_layer_normalization(operands):
    inputs = {name: integers(0, 2, 2, 4, dtype=np.int32) for name in ("segments", "mask")}
    inputs |= {"ids": integers(0, 9, 2, 4, dtype=np.int32), "at": integers(0, 5, 1, 4, dtype=np.int32)}
    body = f"y, counts, total = com.microsoft.EmbedLayerNormalization({operands})"
    check(body, inputs, embeddings(), outputs="y counts total")


def test_more_tokens_than_positions():
    inputs = {"ids": integers(0, 9, 1, 6, dtype=np.int32)}
    body = 'y = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, b)'
    with pytest.raises(onnx2jax.ShapeError, match="6 tokens are too many"):
        onnx2jax.load(build(body, inputs, embeddings()))(**inputs)


def quantized(dtype, *omitted):
    """A QEmbedLayerNormalization without the `omitted` operands, its inputs and its weights."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    weights = {name: integers(low, high, *shape, dtype=dtype) for name, shape in SHAPES.items()}
    scales = {f"{name}_scale": f32(integers(5, 15) / 1000) for name in SHAPES}
    zeros = {f"{name}_zero": integers(low, high, dtype=dtype) for name in SHAPES}
    inputs = {"ids": integers(0, 9, 2, 4, dtype=np.int32), "segments": integers(0, 2, 2, 4, dtype=np.int32)}
    names = [*inputs, *weights, "mask", *scales, *zeros]
    operands = ", ".join('""' if name.startswith(omitted) else name for name in names)
    body = f"y, counts = com.microsoft.QEmbedLayerNormalization<epsilon=0.01>({operands})"
    return body, inputs | {"mask": np.int32([[1, 1, 1, 1], [1, 1, 0, 0]])}, weights | scales | zeros


@pytest.mark.parametrize("omitted", [(), ("segments", "kinds", "mask")])
@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_quantized_tables(dtype, omitted):
    assert not check(*quantized(dtype, *omitted), outputs="y counts").params


@pytest.mark.parametrize(("name", "wrong"), [("ids", 9), ("ids", -1), ("segments", 2)])
def test_an_id_outside_a_quantized_table_is_an_error(name, wrong):
    body, inputs, weights = quantized(np.uint8)
    inputs[name][1, 2] = wrong
    with pytest.raises(onnx2jax.InputError, match=f"index {wrong} is out of range"):
        onnx2jax.load(build(body, inputs, weights))(**inputs)


def test_a_quantized_table_needs_its_scale():
    with pytest.raises(onnx2jax.InvalidModelError, match="segment_embedding needs a scale"):
        onnx2jax.load(build(*quantized(np.uint8, "kinds_scale")))
