import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal

EDGES = f32([-np.inf, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, np.inf, np.nan])
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor Log Neg Reciprocal Round Sin Sinh
    Sqrt Tan Tanh"""


def test_unary():
    check(" ".join(f"{op} = {op}(x)" for op in UNARY.split()), {"x": EDGES}, outputs=UNARY)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.float32])
@pytest.mark.parametrize("known", [False, True])
def test_division_and_remainders_of_every_sign(dtype, known):
    a, b = np.array([[7], [-7], [6], [0]], dtype), np.array([3, -3], dtype)
    operands = {"a": a, "b": b}
    body = "q = Div(a, b) r = Mod<fmod=1>(a, b)" + " m = Mod(a, b)" * (dtype != np.float32)
    want = (a / b).astype(dtype), np.fmod(a, b), *([np.mod(a, b)] * (dtype != np.float32))
    inputs = ({}, operands) if known else (operands,)
    check(body, *inputs, want=want, outputs="q r m"[: 2 * len(want)])


def test_variadic_operators_broadcast():
    inputs = {"a": normal(2, 1), "b": normal(3), "c": normal()}
    check("p = Sum(a, b, c) q = Min(a, b, c) r = Max(a, b, c) s = Mean(a, b, c)", inputs, outputs="p q r s")


@pytest.mark.parametrize(
    ("x", "e", "want"),
    [
        (f32([-2, 0, 4]), f32([3, 0, -0.5]), f32([-8, 1, 0.5])),
        (f32([-2, 2]), np.array([3, -2]), f32([-8, 0.25])),
        (np.array([3, -1, 2, -1]), np.array([19, 101, -1, -2]), np.array([3**19, -1, 0, 1])),
        (np.array([3, 10], np.int32), f32([2, 0.5]), np.array([9, 3])),
    ],
)
def test_pow(x, e, want):
    check("y = Pow(x, e)", {"x": x, "e": e}, want=want)


def test_a_constant_integer_base_needs_no_more_bits_than_its_powers():
    check("y = Pow(x, e)", {"e": np.int64([0, 4, 13])}, {"x": np.int64([5])}, want=np.int64([1, 5**4, 5**13]))


def test_a_square_has_a_gradient_for_any_base():
    model = onnx2jax.load(build("e = Constant<value_float=2.0>() y = Pow(x, e)", {"x": normal(3)}))
    assert_close(jax.grad(lambda x: model(x).sum())(f32([-3, 0, 2])), [-6, 0, 4])


def test_clip():
    x = {"x": EDGES[1:-2]}
    body = 'p = Clip(x, low, high) q = Clip(x, high, low) r = Clip(x, "", high)'
    check(body, x, {"low": f32(-1), "high": f32(1)}, outputs="p q r")
    check("y = Clip<min=0.0>(x)", x, opset=9)


def test_broadcasting_before_opset_7():
    a, b = normal(2, 3, 4), normal(3)
    check("y = Sub<broadcast=1, axis=1>(a, b)", {"a": a, "b": b}, opset=6, want=a - b[:, None])
    with pytest.raises(onnx2jax.ShapeError, match="broadcast=1"):
        check("y = Sub(a, b)", {"a": a, "b": normal(4)}, opset=6)


@pytest.mark.parametrize("node", ["Div", "Mod"])
def test_integer_division_by_a_constant_zero_is_refused(node):
    with pytest.raises(onnx2jax.ShapeError, match="an integer is divided by 0"):
        onnx2jax.load(build(f"y = {node}(a, b)", {"a": np.int32(5)}, {"b": np.int32([0, 2])}))
