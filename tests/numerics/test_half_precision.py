"""16-bit tensors are computed in float32, and rounded only where they must be 16 bits wide."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.models import build, normal
from tests.targets import for_cuda, pretending

pytestmark = pytest.mark.as_users

f16 = np.float16


@pytest.fixture(params=["optimized", "plain", "gpu"])
def run(request):
    def run(body, inputs, constants=None, opset=21):
        proto = build(body, inputs, constants, opset=opset)
        if request.param == "gpu":
            with pretending("gpu"):
                return onnx2jax.load(proto)(**inputs)
        return onnx2jax.load(proto, optimize=request.param == "optimized")(**inputs)

    return run


def assert_rounded_once(got, exact, slack=0.0):
    assert got.dtype == f16
    np.testing.assert_allclose(np.asarray(got, float), exact, rtol=2**-10, atol=2**-24 + slack)


def test_a_spelled_layer_norm_survives_a_large_activation(run):
    x = normal(3, 16, dtype=f16)
    x[:, 0] = 900
    body = """m = ReduceMean<axes=[-1]>(x) d = Sub(x, m) s = Pow(d, two) v = ReduceMean<axes=[-1]>(s)
        e = Add(v, eps) r = Sqrt(e) y = Div(d, r)"""
    wide = x.astype(float)
    want = (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True)
    assert_rounded_once(run(body, {"x": x}, {"two": f16(2), "eps": f16(1e-5)}, 17), want)


@pytest.mark.parametrize(
    ("body", "exact"),
    [
        ("y = Gemm<alpha=0.0009765625>(x, x)", lambda x: x @ x / 1024),
        ("y = ReduceL2(x)", lambda x: np.sqrt((x * x).sum(keepdims=True))),
        ("s = Mul(x, x) t = Transpose(s) y = Sqrt(t)", lambda x: x.T),
        ("s = Mul(x, x) t = ReduceSum(s) y = Div(s, t)", lambda x: x * x / (x * x).sum()),
    ],
)
def test_nothing_overflows_on_the_way(run, body, exact):
    x = (abs(normal(8, 8)) * 100 + 300).astype(f16)
    assert_rounded_once(run(body, {"x": x}), exact(x.astype(float)))


@pytest.mark.parametrize(
    "body",
    [
        "y = Attention<scale=1.0>(q, k, v)",
        "t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) p = Softmax(s) y = MatMul(p, v)",
    ],
)
def test_scores_are_not_rounded(run, body):
    q, k = (10 + normal(1, 2, 4, 16) / 20).astype(f16), (10 + normal(1, 2, 8, 16) / 50).astype(f16)
    v = normal(1, 2, 8, 4, dtype=f16)
    scores = q.astype(float) @ k.astype(float).swapaxes(2, 3)  # near 1,600, where float16 has steps of 1
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    want = weights / weights.sum(-1, keepdims=True) @ v.astype(float)
    assert_rounded_once(run(body, {"q": q, "k": k, "v": v}, opset=23), want, slack=2**-9)


@pytest.mark.parametrize(("to", "dtype"), [(10, f16), (16, ml_dtypes.bfloat16)])
def test_an_explicit_cast_rounds(run, to, dtype):
    x = normal(50) * 1000
    got = run(f"h = Cast<to={to}>(x) f = Cast<to=1>(h) y = Sub(f, x)", {"x": x})
    np.testing.assert_array_equal(got, x.astype(dtype).astype(np.float32) - x)


def test_an_explicit_cast_takes_a_rounded_operand(run):
    x = normal(50, dtype=f16)
    np.testing.assert_array_equal(run("s = Mul(x, x) y = Cast<to=1>(s)", {"x": x}), x * x)


def test_a_product_takes_rounded_operands(run):
    x, one = np.array([[1.0]], f16), np.array([[4096.0]], f16)
    body = "a = Add(x, tiny) p = MatMul(a, one) y = Sub(p, one)"
    np.testing.assert_array_equal(run(body, {"x": x, "one": one}, {"tiny": f16(2**-12)}), [[0]])


def test_stored_tensors_stay_16_bits_wide():
    x, weights = normal(80, 64, dtype=f16), {"w": normal(64, 64, dtype=f16), "b": normal(64, dtype=f16)}
    model = onnx2jax.load(
        build("h = Gemm<transB=1>(x, w, b) t = Tanh(h) y = MatMul(t, w)", {"x": x}, weights)
    )
    assert {leaf.dtype for leaf in jax.tree.leaves(model.frozen(x)) if leaf.ndim} == {np.dtype(f16)}
    products = [line for line in model.lower(x).as_text().splitlines() if "dot_general" in line]
    assert len(products) == 2 and all("(tensor<80x64xf16>, tensor<64x64xf16>)" in line for line in products)


@pytest.mark.parametrize(
    ("to", "guard"),
    [
        (10, "reduce_precision"),
        (16, "reduce_precision"),
        (17, "optimization_barrier"),
        (1, "reduce_precision"),
    ],
)
def test_a_gpu_cannot_skip_a_cast_and_its_inverse(to, guard):
    """It skips a conversion of floats whose result goes straight into another."""
    x = normal(4, dtype=np.float64)
    with jax.enable_x64(True):
        model = onnx2jax.load(build(f"h = Cast<to={to}, saturate=0>(x) y = Cast<to=11>(h)", {"x": x}))
        ops = re.findall(r"stablehlo\.(\w+)", for_cuda(model, {"x": x}))
    assert guard in ops and ops[ops.index(guard) - 1] == ops[-1] == "convert"


def test_a_cast_keeps_the_least_and_the_greatest_float16(run):
    x = np.array([6e-8, 3e-6, -1e-9, 65519, 65520, np.nan], np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(run("h = Cast<to=10>(x) y = Cast<to=1>(h)", {"x": x}), x.astype(f16))
