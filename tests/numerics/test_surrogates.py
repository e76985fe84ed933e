"""Rounding counts as the identity in a gradient, and a value that saturates has none."""

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.graphs import load
from tests.models import assert_close, build, f32, integers, normal, onnxruntime

X = f32([-20, -3.26, 0.04, 1, 12.6, 12.9, 50])
INSIDE = f32([0, 1, 1, 1, 1, 0, 0])


def gradient(model, x, *others):
    return jax.grad(lambda x: model(x, *others).sum())(x)


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("zero", [np.int8(0), np.uint8(128)])
@pytest.mark.parametrize("between", ["Identity(q)", "Transpose(q)", "Max(q, q)"])
def test_a_quantizer_passes_what_does_not_saturate(zero, between, optimize):
    body = f"q = QuantizeLinear(x, s, z) m = {between} y = DequantizeLinear(m, s, z)"
    model = onnx2jax.load(build(body, {"x": X}, {"s": f32(0.1), "z": zero}), optimize=optimize)
    assert_close(gradient(model, X), INSIDE)
    assert_close(jax.jit(jax.vmap(jax.jacfwd(model)))(X[None])[0], np.diag(INSIDE))


def test_float8_codes_pass_gradients():
    body = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    constants = {"s": f32(12.8 / 448), "z": np.zeros((), ml_dtypes.float8_e4m3fn)}
    x = f32([-20, -3.26, 0.04, 12, 50])
    assert_close(gradient(onnx2jax.load(build(body, {"x": x}, constants)), x), f32([0, 1, 1, 1, 0]))


def test_a_dynamically_quantized_product_has_the_float_one_s_gradient():
    x, w = normal(3, 8), integers(-100, 100, 8, 4, dtype=np.int8)
    body = """q, s, z = DynamicQuantizeLinear(x) p = MatMulInteger(q, w, z) f = Cast<to=1>(p)
        t = Mul(s, ws) y = Mul(f, t)"""
    proto = build(body, {"x": x}, {"w": w, "ws": f32(0.01)})
    model = onnx2jax.load(proto)
    assert_close(gradient(model, x), np.broadcast_to(0.01 * w.sum(1, dtype=np.float32), x.shape))
    assert_close(jax.vjp(model, x)[0], *onnxruntime(proto, {"x": x}))


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize(
    ("step", "plain", "shapes"),
    [
        ("QLinearMatMul(q, s, z, w, ws, z, os, z)", "MatMul(x, w)", [(3, 6), (6, 4)]),
        (
            "QLinearConv<pads=[1,1,1,1]>(q, s, z, w, ws, z, os, z)",
            "Conv<pads=[1,1,1,1]>(x, w)",
            [(1, 2, 5, 5), (3, 2, 3, 3)],
        ),
        ("com.microsoft.QLinearAdd(q, s, z, w, ws, z, os, z)", "Add(x, w)", [(3, 4), (3, 4)]),
        ("com.microsoft.QLinearMul(q, s, z, w, ws, z, os, z)", "Mul(x, w)", [(3, 4), (3, 4)]),
        (
            "com.microsoft.QLinearGlobalAveragePool(q, s, z, os, z)",
            "GlobalAveragePool(x)",
            [(1, 2, 3, 3), ()],
        ),
    ],
)
def test_a_qlinear_operator_has_the_float_one_s_gradient(step, plain, shapes, optimize):
    x, w = normal(*shapes[0]), integers(-100, 100, *shapes[1], dtype=np.int8)
    constants = {"s": f32(0.05), "z": np.int8(0), "w": w, "ws": f32(0.01), "os": f32(0.2)}
    body = f"q = QuantizeLinear(x, s, z) p = {step} y = DequantizeLinear(p, os, z)"
    model = onnx2jax.load(build(body, {"x": x}, constants), optimize=optimize)
    floats = onnx2jax.load(build(f"y = {plain}", {"x": x}, {"w": f32(0.01 * w)}))
    assert_close(gradient(model, x), gradient(floats, x))


HEAD = "g (float[7] x, bool c) => (float[7] y) <float s = {0.1}, int8 z = {0}, int64 n = {2}>"


@pytest.mark.parametrize(
    "middle",
    [
        """m = If(c) <then_branch = t () => (int8[7] a) { a = Max(q, q) },
            else_branch = e () => (int8[7] b) { b = Min(q, q) }>""",
        """m = Loop(n, "", q) <body = b (int64 i, bool go, int8[7] a) => (bool on, int8[7] b) {
            on = Identity(go) f = DequantizeLinear(a, s, z) b = QuantizeLinear(f, s, z) }>""",
    ],
    ids=["branch", "loop"],
)
def test_codes_keep_their_gradient_across_control_flow(middle):
    model = load(f"{HEAD} {{ q = QuantizeLinear(x, s, z) {middle} y = DequantizeLinear(m, s, z) }}")
    assert_close(jax.jit(lambda c: gradient(model, X, c))(np.True_), INSIDE)


def test_codes_keep_their_gradient_across_a_size_that_is_read():
    body = """q = QuantizeLinear(x, s, z) f = DequantizeLinear(q, s, z) keep = Greater(f, s)
        m = Compress(q, keep) y = DequantizeLinear(m, s, z)"""
    model = onnx2jax.load(build(body, {"x": X}, {"s": f32(0.1), "z": np.int8(0)}))
    assert_close(gradient(model, X), f32([0, 0, 0, 1, 1, 0, 0]))


def test_codes_keep_their_gradient_through_a_linear_resize():
    step, constants = (
        'Resize<mode="linear">({}, "", twice)',
        {"s": f32(0.1), "z": np.int8(0), "twice": f32([2])},
    )
    body = f"q = QuantizeLinear(x, s, z) m = {step.format('q')} y = DequantizeLinear(m, s, z)"
    x = normal(5)
    model, floats = (
        onnx2jax.load(build(text, {"x": x}, constants)) for text in (body, f"y = {step.format('x')}")
    )
    assert_close(gradient(model, x), gradient(floats, x))
