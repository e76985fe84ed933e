import numpy as np
import pytest
from onnx import helper

import onnx2jax
from onnx2jax.ops.registry import TRAINING
from tests.models import assert_close, build, f32, normal, reference


def step(op, states, count, **attributes):
    """A model that updates a matrix and a vector, and its inputs."""
    inputs = {"rate": f32(0.1), "count": np.array(count)}
    for kind in ["x", "g", *states]:
        inputs |= {f"{kind}a": normal(2, 3) ** 2, f"{kind}b": normal(4) ** 2}
    outputs = [f"new_{kind}{tensor}" for kind in ["x", *states] for tensor in "ab"]
    node = helper.make_node(op, list(inputs), outputs, domain=TRAINING, **attributes)
    model = build([node], inputs, outputs=" ".join(outputs))
    model.opset_import.append(helper.make_opsetid(TRAINING, 1))
    return model, inputs


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize(
    ("op", "states", "attributes"),
    [
        ("Adagrad", "h", {"decay_factor": 0.1, "norm_coefficient": 0.2}),
        ("Adam", "vh", {}),
        ("Adam", "vh", {"alpha": 0.0, "beta": 0.5, "norm_coefficient": 0.1, "norm_coefficient_post": 0.2}),
        ("Momentum", "v", {"alpha": 0.9, "beta": 0.3, "norm_coefficient": 0.1, "mode": "standard"}),
        ("Momentum", "v", {"alpha": 0.9, "beta": 0.3, "norm_coefficient": 0.1, "mode": "nesterov"}),
    ],
)
def test_steps(op, states, attributes, count):
    model, inputs = step(op, states, count, **attributes)
    for got, want in zip(onnx2jax.load(model)(**inputs), reference(model, inputs), strict=True):
        assert_close(got, want)


def test_a_missing_state_is_refused():
    model, _ = step("Adam", "v", 1)
    with pytest.raises(onnx2jax.InvalidModelError, match="each tensor needs 4"):
        onnx2jax.load(model)
