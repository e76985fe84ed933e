import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((4, 3), (2, 3, 5)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 4, 3), (1, 1, 3, 2)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul_broadcasts(a, b):
    check("y = MatMul(a, b)", {"a": normal(*a), "b": normal(*b)})


@pytest.mark.parametrize(("trans_a", "trans_b", "bias"), [(0, 1, (5,)), (1, 0, (3, 1)), (1, 1, ())])
def test_gemm(trans_a, trans_b, bias):
    a, b = normal(4, 3) if trans_a else normal(3, 4), normal(5, 4) if trans_b else normal(4, 5)
    body = f"y = Gemm<transA={trans_a}, transB={trans_b}, alpha=0.5, beta=-2.0>(a, b, c)"
    check(body, {"a": a}, {"b": b, "c": normal(*bias)})


def test_gemm_6_broadcasts():
    a, b, c = normal(2, 3), normal(3, 4), normal(4)
    check("y = Gemm<broadcast=1>(a, b, c)", {"a": a}, {"b": b, "c": c}, opset=6, want=a @ b + c)


def test_gemm_ignores_the_bias_when_beta_is_zero():
    a, b = normal(2, 3), normal(3, 4)
    check("y = Gemm<beta=0.0>(a, b, c)", {"a": a}, {"b": b, "c": f32(np.nan)}, want=a @ b)


def test_gemm_scales_integers_before_truncating():
    inputs = {"a": np.int32([[3]]), "b": np.int32([[1, -1]]), "c": np.int32([1, 0])}
    check("y = Gemm<alpha=0.5, beta=0.5>(a, b, c)", inputs, want=[[2, -1]])


@pytest.mark.parametrize("bias", [(4, 4), (1, 1, 4)])
def test_gemm_bias_cannot_enlarge_the_result(bias):
    inputs = {"a": normal(1, 3), "b": normal(3, 4), "c": normal(*bias)}
    with pytest.raises(onnx2jax.ShapeError, match="cannot broadcast"):
        onnx2jax.load(build("y = Gemm(a, b, c)", inputs, symbolic=False))


@pytest.mark.parametrize(
    "groups",
    [integers(0, 5, 11, 2), np.full((9, 3), 4), integers(0, 5, 1, 2), integers(0, 5, 0, 2)],
    ids=["mixed", "all alike", "fewer than groups", "empty"],
)
def test_grouped_matmul(groups):
    x, w, b = normal(len(groups), 3), normal(5, 4, 3), normal(5, 4)
    want = np.einsum("mk,msnk->msn", x, w[groups]) + b[groups]
    check(
        "y = GroupedMatMul<transB=1>(x, w, g, b)",
        {"x": x, "g": groups},
        {"w": w, "b": b},
        opset=29,
        want=want,
    )


@pytest.mark.parametrize("wrong", [-1, 2])
def test_grouped_matmul_refuses_an_invalid_group(wrong):
    inputs = {"x": f32([[2]]), "g": np.array([[1, wrong]])}
    model = onnx2jax.load(build("y = GroupedMatMul(x, w, g)", inputs, {"w": f32([[[3]], [[5]]])}, opset=29))
    with pytest.raises(onnx2jax.InputError, match=f"group {wrong} is out of range"):
        model(**inputs)


def test_grouped_matmul_gradient():
    x, w, g = normal(6, 3), normal(4, 3, 2), integers(0, 4, 6, 2)
    loaded = onnx2jax.load(build("y = GroupedMatMul(x, w, g)", {"x": x, "w": w, "g": g}, opset=29))
    got = jax.grad(lambda x, w: (loaded(x, w, g) ** 2).sum(), (0, 1))(x, w)
    want = jax.grad(lambda x, w: (jax.numpy.einsum("mk,mskn->msn", x, w[g]) ** 2).sum(), (0, 1))(x, w)
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


def test_det_of_half_floats():
    x = normal(2, 4, 4, dtype=np.float16)
    check("y = Det(x)", {"x": x}, want=np.linalg.det(x.astype(np.float32)), tolerance=1e-3)
