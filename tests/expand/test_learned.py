"""Which float tensors are params. Each case stores one tensor, which its text calls T."""

import math

import jax
import ml_dtypes
import numpy as np
import optax
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal
from tests.surgery.exported import from_dynamo

X, W, VECTOR = normal(4, 4), normal(4, 4), normal(4)
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
ADD, MUL, SUB, DIV, POW = (f"y = {op}(h, T)" for op in ("Add", "Mul", "Sub", "Div", "Pow"))
EPSILON = "s = Mul(h, h) a = Add(s, T) y = Sqrt(a)"
SCALED = "t = Transpose(h) s = MatMul(h, t) a = Mul(s, T) y = Softmax(a)"
MASKED = "a = Add(h, T) y = Softmax(a)"
FILLED = "c = Less(h, x) y = Where(c, T, h)"
GEM = "a = Relu(h) y = Pow(a, T)"
SCATTER = "i = Cast<to=7>(x) y = ScatterElements(T, i, h)"
CHANNELS = "s = Constant<value_ints=[1, 4, 4]>() r = Reshape(h, s) "
BLUR = np.tile(f32([0.27, 0.46, 0.27]), (4, 1, 1))
ANGLES = f32(np.arange(4)[:, None] * f32([1, 0.01, 1, 0.01]))
NUMBER, FILL, TABLE = "a number in a formula", "a mask or a fill value", "a table that a formula gave"
BOUND, GRID, SOURCE = "a bound or a threshold", "a grid of round numbers", "a constant of the source code"
BY_NAME = "a statistic, a mask or a table, by its name"

# fmt: off
NOT_LEARNED = [
    (POW, "val_1", 2, "an exponent"), (POW, "norm.alpha", 3, "an exponent"),
    (GEM, "val_1", 0.5, "an exponent"), (POW, "degrees", [1, 2, 3, 4], "an exponent"),
    (EPSILON, "val_1", 1e-6, "an epsilon"), (EPSILON, "norm.bias", [1e-5], "an epsilon"),
    (ADD, "norm.eps", 1e-6, "an epsilon"),
    (MUL, "val_1", -1.62, NUMBER), (DIV, "scalar_tensor_default_6", 627.509, NUMBER),
    (MUL, "val_1", [8**-0.25], NUMBER), (MUL, "beta", 0.044715, NUMBER), (DIV, "act.c", 2**0.5, NUMBER),
    (MUL, "k", math.pi, NUMBER), (MUL, "half", 0.5, NUMBER), (SUB, "unity", [1], NUMBER),
    (MUL, "Mu_Mulcst", 0.3719, NUMBER), (MUL, "model/embeddings/mul/y:0", 0.3719, NUMBER),
    (MUL, "const_3", 0.3719, NUMBER), (MUL, "1234", 1 / 6, NUMBER),
    (MUL, "embed.embed_scale", 24**0.5, NUMBER), (SCALED, "val_1", 12**-0.5, "an attention scale"),
    (SCALED, "attention.scale", 0.125, "an attention scale"),
    (FILLED, "val_1", np.finfo(np.float32).min, FILL), (FILLED, "attn.masked_bias", -1e4, FILL),
    (ADD, "position_bias", np.triu(np.full((4, 4), -np.inf), 1) + W, FILL),
    (MASKED, "val_1", 0 * W, FILL), (ADD, "zeros_3", ZEROS, FILL), (SCATTER, "z", 0 * W, FILL),
    (MASKED, "attn.bias", np.triu(np.full((4, 4), -1e9), 1), TABLE),
    ("y = Clip(h, T)", "low", -0.731, BOUND), (FILLED, "other", 0.731, BOUND),
    ("y = Greater(h, T)", "limits", VECTOR, BOUND),
    ("y = Cos(T)", "val_1", ANGLES, TABLE),
    ("r = Unsqueeze(h, last) a = Mul(r, T) y = Sin(a)", "rotary.theta", [1, 0.01], TABLE),
    (SUB, "pixel_mean", VECTOR, BY_NAME), (MUL, "head.anchor_grid", abs(W), BY_NAME),
    ("a = Sub(x, T) y = Add(a, h)", "onnx::Sub_3", VECTOR, "a statistic"),
    ("r = Sqrt(T) y = Div(h, r)", "spread", abs(VECTOR), "a statistic"),
    (MUL, "onnx::Mul_9", [10, 13, 16, 30], GRID), (SUB, "radial.offset", np.linspace(0, 5, 4), GRID),
    (ADD, "c", np.arange(16).reshape(4, 4) - 0.5, GRID),
    (ADD, "/decoder/Constant_4_output_0", W, SOURCE),
    (CHANNELS + "y = InstanceNormalization(r, T, T)", "val_1", ONES, SOURCE),
    (CHANNELS + "y = Conv<group=4>(r, T)", "pool.filt", BLUR, "a fixed filter"),
]
LEARNED = [
    (MUL, "logit_scale", 2.6592), (SCALED, "logit_scale", 10), (SCALED, "temperature", 0.5),
    (MUL, "exp", 14.550075), (MUL, "onnx::Mul_9", [1.0476063]), (MUL, "s", 0.731), (MUL, "gain", 2),
    (MUL, "block.gate", 0), (MUL, "conv.eps", [0.25]), (MUL, "reconstruct.time_constant", 0.5),
    (MUL, "const_8", 0.73120451),
    (MUL, "dense/mul/ReadVariableOp:0", 1), (MUL, "learnable_affine_block_0.w_0", [1]),
    (ADD, "bias", [0]), ("p = MatMul(h, column) y = Add(p, T)", "val_2", [0]), (ADD, "intercepts", [[0.5]]),
    ("y = PRelu(h, T)", "val_7", [[0.25]]), (GEM, "pool.p", [3]), ("y = Min(h, T)", "act.alpha", 6),
    (MUL, "layer_scale", 1e-6 * ONES), (MUL, "onnx::Mul_9", ONES), (MUL, "add_6", 1 + VECTOR / 50),
    (ADD, "val_2", ZEROS), ("y = LayerNormalization(h, T)", "val_2", ONES),
    ("y = MatMul(h, T)", "val_2", 0 * W), ("y = MatMul(T, h)", "const_fold_opt__7", np.sign(W)),
    ("t = Transpose(T) y = MatMul(h, t)", "const_7", np.eye(4)), (ADD, "const_7", W),
    ("y = Concat<axis=0>(T, h)", "expand", [ZEROS]), (ADD, "embedding_1", W), (ADD, "pos_embed", 0 * W),
    (MASKED, "unsqueeze_14", W), (MASKED, "relative_position_bias", 0 * W), (FILLED, "mask_token", ZEROS),
    (MUL, "policy.log_std", ZEROS), (MUL, "fc_mean.weight", VECTOR), (MUL, "k", [1, 2, 3, 4]),
    ("a = Mul(h, T) y = Sin(a)", "radial.freq", VECTOR), ("y = Sub(x, T)", "c", VECTOR),
    (CHANNELS + "y = Conv<group=4>(r, T)", "onnx::Conv_5", normal(4, 1, 3)),
]
# fmt: on


def model_with(text, name, values, dtype=np.float32):
    stored = {"fc.weight": W, "column": normal(4, 1), name: np.asarray(values, np.float64)}
    stored = {key: x.astype(dtype) for key, x in stored.items()} | {"last": np.array([-1])}
    body = 'h = MatMul(x, "fc.weight") ' + text.replace("T)", f'"{name}")').replace("T,", f'"{name}",')
    return build(body, {"x": X.astype(dtype)}, stored, symbolic=False)


def reasons(proto, **options):
    return onnx2jax.load(proto, **options).summary().not_params


@pytest.mark.parametrize(("text", "name", "values", "reason"), NOT_LEARNED)
def test_what_was_not_learned_is_no_param(text, name, values, reason):
    model = onnx2jax.load(model_with(text, name, values))
    assert name not in model.params and model.summary().not_params == {name: reason}


@pytest.mark.parametrize(("text", "name", "values"), LEARNED)
def test_what_may_have_been_learned_is_a_param(text, name, values):
    assert name in onnx2jax.load(model_with(text, name, values)).params


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_types_are_judged_alike(dtype):
    for case in [(MUL, "k", math.pi), (SCALED, "scale", 12**-0.5), (FILLED, "masked_bias", -1e4)]:
        assert list(reasons(model_with(*case, dtype))) == [case[1]]
    # Rounding leaves the weights of a normalisation evenly spaced, but they are no grid.
    near_one = 1 + float(ml_dtypes.finfo(dtype).eps) * np.arange(4)
    assert not reasons(model_with(MUL, "onnx::Mul_9", near_one, dtype))


def test_rotary_tables_are_known_by_their_operator():
    inputs, tables = (
        {"x": normal(1, 1, 2, 4), "at": np.array([[0, 1]])},
        {"a": normal(2, 2), "b": normal(2, 2)},
    )
    proto = build("y = RotaryEmbedding(x, a, b, at)", inputs, tables, opset=23)
    assert reasons(proto) == {"a": TABLE, "b": TABLE}


def test_constant_nodes_of_pytorch_are_weights_only_in_a_frozen_module():
    nodes = '"onnx::Mul_1" = Constant<value = float[2] {0.31, 0.77}>() h = Mul(x, "onnx::Mul_1") '
    frozen = '"2" = Constant<value = float[2, 1] {0.13, 0.59}>() y = MatMul(h, "2")'
    for text, params in [("y = MatMul(h, w)", {"w"}), (frozen, {"onnx::Mul_1", "2"})]:
        proto = build(nodes + text, {"x": normal(3, 2)}, {"w": normal(2, 1)})
        proto.producer_name = "pytorch"
        assert onnx2jax.load(proto).params.keys() == params


def test_a_round_number_in_the_state_of_a_pytorch_module_may_be_untrained():
    for name in ("gate", "onnx::Mul_9"):
        proto = model_with(MUL, name, [1])
        assert list(reasons(proto)) == [name]
        proto.producer_name = "pytorch"
        assert not reasons(proto)


@pytest.mark.parametrize(
    ("name", "values", "sources", "is_param"),
    [
        ("net.kept", VECTOR, None, False),
        ("net.mean", VECTOR, None, True),
        ("val_3", 1, ["net.mean", "val_1"], True),
        ("val_3", W, ["net.kept", "val_1"], False),
        ("val_3", W, ["val_1"], False),
        ("val_3", W, None, True),
    ],
)
def test_the_notes_of_the_dynamo_exporter_decide(name, values, sources, is_param):
    proto = model_with(MUL, name, values)
    from_dynamo(proto, ["fc.weight", "net.mean"], ["net.kept"], folded={name: sources} if sources else {})
    assert (name in onnx2jax.load(proto).params) == is_param


def test_the_names_that_load_gives_change_nothing():
    stored = {"val_0": W, "fc.bias": VECTOR, "val_1": f32(0.37)}
    proto = build('p = MatMul(x, val_0) h = Add(p, "fc.bias") y = Mul(h, val_1)', {"x": X}, stored)
    assert reasons(proto) == reasons(proto, names="module") == {"val_1": NUMBER}


def test_a_normalisation_with_stored_numbers_trains_as_its_formula():
    body = """
        h = MatMul(x, val_0) q = Pow(h, val_1) v = ReduceMean(q, last) e = Add(v, val_2) r = Sqrt(e)
        d = Div(h, r) y = Mul(d, val_3)
    """
    stored = {"val_0": W, "val_1": f32(2), "val_2": f32(1e-6), "val_3": f32(0.125), "last": np.array([-1])}
    model, optimizer = onnx2jax.load(build(body, {"x": X}, stored)), optax.adamw(1e-2)

    def by_hand(params, x):
        h = x @ params["val_0"]
        return 0.125 * h / jax.numpy.sqrt((h**2).mean(-1, keepdims=True) + 1e-6)

    def trained(apply):
        params, state = model.params, optimizer.init(model.params)
        gradient = jax.jit(jax.grad(lambda params: ((apply(params, X) - W) ** 2).sum()))
        for _ in range(3):
            updates, state = optimizer.update(gradient(params), state, params)
            params = optax.apply_updates(params, updates)
        return params["val_0"]

    assert_close(trained(model.apply), trained(by_hand))


def test_a_constant_node_of_one_element_is_a_param_by_its_name():
    constants = (f'"{name}" = Constant<value = float[1] {{0.31}}>()' for name in ("conv.b_0", "helper.3"))
    proto = build(" ".join(constants) + ' h = Add(x, "conv.b_0") y = Mul(h, "helper.3")', {"x": X})
    assert_close(onnx2jax.load(proto).apply({"conv.b_0": f32([1])}, X), (X + 1) * 0.31)


def test_the_scale_of_a_dynamically_quantized_weight_is_no_param():
    body = """
        q, step, zero = DynamicQuantizeLinear(x) p = MatMulInteger(q, codes, zero) f = Cast<to=1>(p)
        both = Mul(step, weight_scale) y = Mul(f, both)
    """
    proto = build(body, {"x": X}, {"codes": (9 * W).astype(np.int8), "weight_scale": abs(VECTOR)})
    assert reasons(proto) == {"weight_scale": "a quantization scale"}


def test_a_table_in_a_product_is_no_param():
    dct = np.cos(np.pi / 16 * np.outer(np.arange(16) + 0.5, np.arange(16)))
    proto = build('y = MatMul(x, "dct.weight")', {"x": normal(2, 16)}, {"dct.weight": f32(dct)})
    assert reasons(proto) == {"dct.weight": TABLE}
