import numpy as np

import onnx2jax
from onnx2jax.ops.registry import TRAINING
from tests.models import assert_close, build, normal


def test_the_gradient_is_taken_at_the_nodes_own_inputs():
    body = f"""p = Mul(x, z) s = Sin(p) t = ReduceSum(s)
        y = {TRAINING}.Gradient<xs=["x"], zs=["z"], y="t">(at, z)"""
    inputs = {name: normal(3) for name in ("x", "z", "at")}
    model = build(body, inputs)
    model.opset_import.add(domain=TRAINING, version=1)
    assert_close(onnx2jax.load(model)(**inputs), inputs["z"] * np.cos(inputs["at"] * inputs["z"]))
