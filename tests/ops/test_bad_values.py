"""A value that ONNX Runtime raises on is an InputError, and every other value gives its result."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal, session

MS, ML = "com.microsoft.", "ai.onnx.ml."


def i64(*values):
    return np.array(values, np.int64)


def i32(*values):
    return np.array(values, np.int32)


def floats(**shapes):
    return {name: normal(*shape) for name, shape in shapes.items()}


ROTARY, BUFFER = (
    floats(x=(1, 1, 2, 4), c=(3, 2), s=(3, 2)),
    floats(x=(2, 1, 4), a=(2, 1, 3, 4), b=(2, 1, 3, 4)),
)
CACHE, TABLES = floats(x=(1, 4, 2), u=(1, 2, 2)), floats(w=(3, 4), p=(3, 4), g=(4,))
GROUPS = floats(q=(1, 1, 32), k=(1, 1, 16), a=(1, 1, 3, 16))
BEAMS = f'y, c, d = {MS}MultiHeadAttention<num_heads=1>(x, x, x, "", "", "", a, b, {{}})'
BRANCHES = "then_branch=t () => (float[] a) {a = Gather(x, i)}, else_branch=e () => (float[] b) {b = Neg(z)}"
TRIP = "body = b (int64 k, bool c, float[1] s) => (bool d, float[1] t) {{d = Identity(c) {}}}"

# The nodes, the input "i" as a function of the value that is tried, the constants, and the opset.
CASES = {
    "Gather": ("y = Gather(x, i)", i64, floats(x=(3, 2))),
    "Gather of bytes": (
        "e = Gather(x, i) y = DequantizeLinear(e, s)",
        i32,
        {"x": np.uint8([1, 2, 3]), "s": f32(2)},
    ),
    "GatherElements": ("y = GatherElements(x, i)", i64, floats(x=(3,))),
    "GatherND": ("y = GatherND(x, i)", lambda v: i64([v, 0]), floats(x=(3, 2))),
    "GatherND of nothing": ("y = GatherND(x, i)", lambda v: i64([v]), floats(x=(3, 0))),
    "ScatterElements": ("y = ScatterElements(x, i, u)", i64, floats(x=(3,), u=(1,))),
    "ScatterND": ("y = ScatterND(x, i, u)", lambda v: i64([v]), floats(x=(3,), u=(1,))),
    "Div": ("y = Div(x, i)", i64, {"x": i64(5, -6)}),
    "Mod": ("y = Mod(x, i)", i32, {"x": i32(5, -6)}),
    "a loss": ("y = SoftmaxCrossEntropyLoss(x, i)", i64, floats(x=(1, 3))),
    "an ignored label": (
        'y = NegativeLogLikelihoodLoss<ignore_index=4, reduction="sum">(x, i)',
        i64,
        floats(x=(1, 3)),
    ),
    "RotaryEmbedding": ("y = RotaryEmbedding(x, c, s, i)", lambda v: i64([0, v]), ROTARY, 23),
    "a first position": (f"y = {MS}RotaryEmbedding(x, i, c, s)", i64, ROTARY),
    "RNN": ('y = RNN<hidden_size=2>(x, w, w, "", i)', i32, floats(x=(3, 1, 2), w=(1, 2, 2))),
    "ReverseSequence": ("y = ReverseSequence(x, i)", lambda v: i64(v or 1), floats(x=(3, 1))),
    "TensorScatter": ("y = TensorScatter(x, u, i)", i64, CACHE, 24),
    "a circular cache": ('y = TensorScatter<mode="circular">(x, u, i)', i64, CACHE, 24),
    "MaxUnpool": (
        "y = MaxUnpool<kernel_shape=[3], strides=[3]>(x, i)",
        lambda v: i64([[v]]),
        floats(x=(1, 1, 1)),
    ),
    "RoiAlign": ("y = RoiAlign(x, r, i)", i64, {"x": normal(3, 1, 4, 4), "r": f32([[0, 0, 2, 2]])}),
    "MaxRoiPool": (
        "y = MaxRoiPool<pooled_shape=[1, 1]>(x, i)",
        lambda v: f32([[v, 0, 0, 2, 2]]),
        floats(x=(3, 1, 4, 4)),
    ),
    "SequenceAt": ("s = SequenceConstruct(x, z, x) y = SequenceAt(s, i)", np.int64, floats(x=(2,), z=(2,))),
    "ArrayFeatureExtractor": (f"y = {ML}ArrayFeatureExtractor(x, i)", i64, floats(x=(2, 3))),
    "OneHotEncoder": (f"y = {ML}OneHotEncoder<cats_int64s=[0, 1, 2], zeros=0>(i)", i64, {}),
    "NonMaxSuppression": (
        "y = NonMaxSuppression(b, s, m, i)",
        lambda v: f32([v / 2]),
        {**floats(b=(1, 2, 4), s=(1, 1, 2)), "m": i64(2)},
    ),
    "Attention": ('y = Attention(q, k, k, "", "", "", i)', i64, floats(q=(1, 1, 2, 4), k=(1, 1, 3, 4)), 24),
    "a mask of ends": (
        f"y = {MS}Attention<num_heads=1>(x, w, b, i)",
        lambda v: i32(v or 1),
        floats(x=(1, 3, 4), w=(4, 12), b=(12,)),
    ),
    "a past length": (BEAMS.format("i, n"), i32, {**BUFFER, "n": np.zeros((1, 2, 3), np.int32)}),
    "a beam": (BEAMS.format("n, i"), lambda v: i32([[v, 0, 9], [0, 0, 9]]), {**BUFFER, "n": i32(1)}),
    "a word": (f'y, m = {MS}EmbedLayerNormalization(i, "", w, p, "", g, g)', lambda v: i32([v]), TABLES),
    "a segment": (
        f"y, m = {MS}EmbedLayerNormalization(j, i, w, p, w, g, g)",
        lambda v: i32([v]),
        {**TABLES, "j": i32([0])},
    ),
    "GroupQueryAttention": (
        f"y, c, d = {MS}GroupQueryAttention<num_heads=2, kv_num_heads=1>(q, k, k, a, a, i, t)",
        i32,
        {**GROUPS, "t": np.int32(3)},
    ),
    "a branch": (f"c = Less(i, n) y = If<{BRANCHES}>(c)", i64, {**floats(x=(2,), z=(1,)), "n": i64(3)}),
    "a loop that may not run": (
        f'n = Squeeze(i) y = Loop<{TRIP.format("t = Gather(x, i)")}>(n, "", z)',
        i64,
        floats(x=(2,), z=(1,)),
    ),
    "a loop's counter": (
        f'y = Loop<{TRIP.format("m = Add(k, o) t = Gather(x, m)")}>(i, "", z)',
        np.int64,
        {**floats(x=(2,), z=(1,)), "o": i64(0)},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_call_raises_where_onnx_runtime_does(name):
    body, operand, constants, opset = (*CASES[name], 21)[:4]
    proto = build(body, {"i": operand(1)}, constants, opset=opset, symbolic=False)
    model, oracle = onnx2jax.load(proto), session(proto)
    for value in range(-4, 6):
        i = np.asarray(operand(value))
        try:
            (want,) = oracle.run(None, {"i": i})
        except Exception:  # its errors share no base class
            with pytest.raises(onnx2jax.InputError, match=r'node "\w+"'):
                model(i)
        else:
            assert_close(model(i), want)


@pytest.mark.parametrize("wrong", [3, -4, 2**32, -(2**32), 2**63 - 1])
def test_the_error_names_the_node_and_the_value(wrong):
    model = onnx2jax.load(build("y = Gather(x, i)", {"i": i64(0, 0)}, floats(x=(3,))))
    with pytest.raises(
        onnx2jax.InputError, match=f'"y".*index {wrong} is out of range for an axis of size 3'
    ):
        model(i64(1, wrong))


@pytest.mark.parametrize("name", ["Gather of bytes", "ScatterND", "RNN", "a branch", "a loop's counter"])
def test_vmap_marks_just_the_examples_that_raise(name):
    body, operand, constants = CASES[name]
    proto = build(body, {"i": operand(1)}, constants, symbolic=False)
    wrong = -4 if name == "a branch" else 4
    good, bad = jax.jit(jax.vmap(onnx2jax.load(proto)))(np.stack([operand(1), operand(wrong)]))
    assert_close(good, session(proto).run(None, {"i": np.asarray(operand(1))})[0])
    assert np.isnan(bad).all()


def test_a_token_outside_a_quantized_table_is_an_error():
    body = f"y = {MS}GatherBlockQuantized<block_size=16, bits=8>(d, i, s)"
    model = onnx2jax.load(build(body, {"i": i64(0)}, {"d": np.ones((3, 16), np.uint8), "s": normal(3, 1)}))
    with pytest.raises(onnx2jax.InputError, match=r'"y".*index 3 is out of range'):
        model(i64(3))
