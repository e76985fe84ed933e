import numpy as np
import onnx
import pytest

import onnx2jax
from tests.models import build, check, integers, normal, onnxruntime

MHA = "com.microsoft.MultiHeadAttention"
MASKS = {
    "ends": np.int32([5, 2]),
    "ends_and_starts": np.int32([5, 4, 1, 0]),
    "keys": np.int32([[1, 1, 0, 1, 0], [0, 1, 1, 1, 1]]),
    "pairs": np.int32(np.tri(3, 5, 1)[None].repeat(2, 0)),
}


def onnxruntime_with_qk(model, inputs):
    """It cannot infer the type of the last output."""
    model.graph.output[-1].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return onnxruntime(model, inputs)


def projection(width=24):
    return {"w": normal(6, width) / 2, "b": normal(width)}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_with_a_past(mask, unidirectional):
    inputs = {"x": normal(2, 3, 6), "m": MASKS[mask], "past": normal(2, 2, 2, 2, 4)}
    attributes = f"num_heads=2, unidirectional={unidirectional}"
    body = f"y, present = com.microsoft.Attention<{attributes}>(x, w, b, m, past)"
    model = check(body, inputs, projection(), outputs="y present")
    assert str(model.outputs[1].shape[3]) == "past3 + x1"


def test_attention_with_wider_values_and_a_soft_mask():
    attributes = "num_heads=2, qkv_hidden_sizes=[8, 8, 12], mask_filter_value=-1.5, scale=0.3"
    inputs = {"x": normal(2, 5, 6), "m": np.int32([0, 3]), "ab": normal(1, 2, 5, 5)}
    check(f'y = com.microsoft.Attention<{attributes}>(x, w, b, m, "", ab)', inputs, projection(28))


def test_a_mask_of_one_column_is_ignored():
    body = "y = com.microsoft.Attention<num_heads=2, mask_filter_value=-1e30>(x, w, b, m)"
    check(body, {"x": normal(2, 3, 6), "m": np.int32([[0], [1]])}, projection())


def test_a_square_mask_is_cut_to_the_step():
    square = integers(0, 2, 2, 1, 8, 8, dtype=np.int32) | np.eye(8, dtype=np.int32)
    inputs, weights = {"x": normal(2, 3, 6), "past": normal(2, 2, 2, 2, 4)}, projection()
    body = "y, present = com.microsoft.Attention<num_heads=2>(x, w, b, m, past)"
    cut = inputs | {"m": square[:, 0, 2:5, :5]}
    check(body, inputs | {"m": square}, weights, want=onnxruntime(build(body, cut, weights), cut)[0])


def test_attention_in_a_shared_buffer_equals_a_growing_cache():
    inputs, weights = {"x": normal(2, 3, 6), "m": MASKS["keys"], "past": normal(2, 2, 2, 2, 4)}, projection()
    call = "y, present = com.microsoft.Attention<num_heads=2, unidirectional=1"
    y, present = onnxruntime(
        build(f"{call}>(x, w, b, m, past)", inputs, weights, outputs="y present"), inputs
    )

    def buffer(x):
        return np.pad(x, [(0, 0)] * 3 + [(0, 8 - x.shape[3]), (0, 0)], constant_values=np.nan)

    inputs |= {"past": buffer(inputs["past"]), "n": np.int32([2])}
    body = f'{call}, past_present_share_buffer=1>(x, w, b, m, past, "", n)'
    model = check(body, inputs, weights, want=(y, buffer(present)), outputs="y present")
    with pytest.raises(onnx2jax.InputError, match="past_sequence_length holds 6"):
        model(**inputs | {"n": np.int32([6])})


def test_do_rotary_is_refused():
    body = "y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w, b)"
    with pytest.raises(onnx2jax.UnsupportedError, match="do_rotary"):
        onnx2jax.load(build(body, {"x": normal(2, 3, 6)}, projection()))


@pytest.mark.parametrize("mask", ["ends", "keys", "pairs"])
def test_multi_head_attention_with_a_past(mask):
    inputs = {name: normal(2, 3, 8) for name in "qkv"} | {name: normal(2, 2, 2, 4) for name in ("pk", "pv")}
    inputs |= {"m": MASKS[mask], "ab": normal(2, 1, 3, 5)}
    body = f"y, key, value, qk = {MHA}<num_heads=2, unidirectional=1>(q, k, v, b, m, ab, pk, pv)"
    check(body, inputs, {"b": normal(24)}, want=onnxruntime_with_qk, outputs="y key value qk")


@pytest.mark.parametrize("queries", [1, 3])
def test_causal_cross_attention_does_not_mask_the_last_query(queries):
    inputs = {"q": normal(2, queries, 8), "k": normal(2, 5, 8), "v": normal(2, 5, 6)}
    check(f"y = {MHA}<num_heads=2, unidirectional=1>(q, k, v)", inputs)


def test_cached_cross_attention_biases_only_the_query():
    inputs = {"q": normal(2, 3, 8), "k": normal(2, 2, 5, 4), "v": normal(2, 2, 5, 4)}
    check(f"y = {MHA}<num_heads=2>(q, k, v, b)", inputs, {"b": normal(24)})


def test_packed_operands_equal_separate_ones():
    packed, bias = normal(2, 3, 2, 3, 4), {"b": normal(24)}
    inputs = {name: packed[:, :, :, i].reshape(2, 3, 8) for i, name in enumerate("qkv")}
    (want,) = onnxruntime(build(f"y = {MHA}<num_heads=2>(q, k, v, b)", inputs, bias), inputs)
    check(f'y = {MHA}<num_heads=2>(qkv, "", "", b)', {"qkv": packed}, bias, want=want)
    inputs = {"q": inputs["q"], "kv": packed[:, :, :, 1:]}
    check(f'y = {MHA}<num_heads=2>(q, kv, "", b)', inputs, bias, want=want)


def test_beams_share_a_buffer():
    inputs = {name: normal(4, 1, 8) for name in "qkv"} | {name: normal(4, 2, 6, 4) for name in ("pk", "pv")}
    inputs |= {"n": np.int32([3]), "beams": integers(0, 2, 2, 2, 6, dtype=np.int32)}
    body = f'y, key, value, qk = {MHA}<num_heads=2>(q, k, v, "", "", "", pk, pv, n, beams)'
    check(body, inputs, want=onnxruntime_with_qk, outputs="y qk")
