import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal

X = f32([-4, -1, -0.3, 0, 0.3, 1, 4])
CALLS = [
    "Relu", "LeakyRelu<alpha=0.2>", "ThresholdedRelu<alpha=0.3>", "Elu<alpha=2.0>", "Celu<alpha=2.0>", "Selu",
    "Sigmoid", "HardSigmoid<alpha=0.5, beta=0.6>", "HardSwish", "Softplus", "Softsign", "Mish",
    "Shrink<bias=0.1, lambd=0.3>", "Gelu", 'Gelu<approximate="tanh">', "com.microsoft.Gelu",
    "com.microsoft.FastGelu", "com.microsoft.QuickGelu<alpha=1.5>",
]  # fmt: skip
BODY = " ".join(f"y{i} = {call}(x)" for i, call in enumerate(CALLS))
OUTPUTS = " ".join(f"y{i}" for i in range(len(CALLS)))


def test_values():
    check(BODY, {"x": X}, outputs=OUTPUTS)


def test_gradients_are_finite_far_from_zero():
    model = onnx2jax.load(build(BODY, {"x": X}, outputs=OUTPUTS))
    for call, jacobian in zip(CALLS, jax.jit(jax.jacrev(model))(f32([-1e4, -100, 0, 100, 1e4])), strict=True):
        assert np.isfinite(jacobian).all(), call


def test_a_bias_before_gelu():
    body = "p = com.microsoft.BiasGelu(x, b) q = com.microsoft.FastGelu(x, b)"
    check(body, {"x": normal(2, 3), "b": normal(3)}, outputs="p q")


def test_swish():
    check("y = Swish<alpha=2.0>(x)", {"x": X}, opset=24, want=X / (1 + np.exp(-2 * X)))


@pytest.mark.parametrize(("opset", "shape"), [(6, (3, 1)), (16, (3,))])
def test_prelu_slopes_go_by_channel_only_before_opset_7(opset, shape):
    x, slope = normal(2, 3, 3), normal(3)
    want = np.where(x < 0, x * slope.reshape(shape), x)
    check("y = PRelu(x, slope)", {"x": x}, {"slope": slope}, opset=opset, want=want)


def test_relu_keeps_nan_and_is_flat_at_zero():
    model = check("y = Relu(x)", {"x": f32([np.nan, -1])}, want=f32([np.nan, 0]))
    assert_close(jax.grad(lambda x: model(x).sum())(f32([0, 1])), [0, 1])
