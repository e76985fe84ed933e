"""PyTorch's exporters store equal tensors once. Loading parts them again."""

import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal
from tests.surgery.exported import from_dynamo
from tests.surgery.saved import assert_saves

X, W = normal(3, 4), normal(4, 4)
ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)


def gradients(model):
    return jax.grad(lambda params: (model.apply(params, X) ** 2).sum())(model.params)


def from_torchscript(body, stored):
    proto = build(body, {"x": X}, stored)
    proto.producer_name = "pytorch"
    return proto


@pytest.mark.parametrize("copy", ["b.bias", "onnx::Add_7"])
def test_a_copy_of_an_untrained_parameter_trains_alone(tmp_path, copy):
    body = f'"{copy}" = Identity("a.bias") h = Add(x, "a.bias") p = MatMul(h, w) y = Add(p, "{copy}")'
    model = pickle.loads(pickle.dumps(onnx2jax.load(from_torchscript(body, {"a.bias": ZEROS, "w": W}))))
    slopes = (2 * X @ W).sum(0)
    assert_close(gradients(model)[copy], slopes)
    assert_close(gradients(model)["a.bias"], W @ slopes)
    tuned = model.with_params({**model.params, copy: ONES})
    assert_close(onnx2jax.load(assert_saves(tuned, {"x": X}, tmp_path))(X), X @ W + 1)


def test_a_layer_that_runs_twice_keeps_one_weight():
    body = '"onnx::MatMul_2" = Identity(w) h = MatMul(x, w) y = MatMul(h, "onnx::MatMul_2")'
    assert list(onnx2jax.load(from_torchscript(body, {"w": W})).params) == ["w"]


def test_other_files_share_what_they_share():
    proto = build("c = Identity(b) h = Add(x, b) y = Mul(h, c)", {"x": X}, {"b": ONES})
    assert list(onnx2jax.load(proto).params) == ["b"]


def test_the_traced_calls_tell_merged_parameters_apart(tmp_path):
    body = """
        h = BatchNormalization(x, "n.weight", "n.bias", "n.bias", "n.weight")
        p = MatMul(h, val_0) a = Add(p, "n.bias") q = MatMul(a, val_0) y = Add(q, "n.bias")
    """
    proto = build(body, {"x": X}, {"n.weight": ONES, "n.bias": ZEROS, "val_0": W})
    norm, linear = ["n.weight", "n.bias", "n.running_mean", "n.running_var"], ["h", "fc.weight", "fc.bias"]
    calls = {"h": ["x", *norm]} | dict.fromkeys("paqy", linear)
    from_dynamo(proto, norm[:2] + linear[1:], norm[2:], folded={"val_0": ["fc.weight"]}, calls=calls)
    model = onnx2jax.load(proto)
    assert model.params.keys() == {"n.weight", "n.bias", "val_0", "fc.bias"}
    assert model.apply_training(model.params, X)[1].keys() == {"n.running_mean", "n.running_var"}
    assert_saves(model.with_params({**model.params, "fc.bias": ONES}), {"x": X}, tmp_path)


def test_a_parameter_is_parted_from_an_equal_number():
    proto = build("h = Pow(x, gate) y = Mul(h, gate)", {"x": X}, {"gate": f32(2)})
    model = onnx2jax.load(from_dynamo(proto, ["gate"], calls={"h": ["x"], "y": ["h", "gate"]}))
    assert list(model.params) == ["gate"]
    assert_close(model.apply({"gate": f32(2.5)}, X), 2.5 * X**2)


@pytest.mark.parametrize(("values", "params"), [(ONES, ["add", "add#1"]), (normal(4), ["add"])])
def test_an_untrained_folded_parameter_is_parted_by_module(values, params):
    proto = build("h = Mul(x, add) y = Mul(h, add)", {"x": X}, {"add": values})
    calls = {"h": ["x", "add"], "y": ["h", "add_1"]}
    from_dynamo(proto, ["a.weight", "b.weight"], folded={"add": ["a.weight", "val_0"]}, calls=calls)
    for node, module in zip(proto.graph.node, "ab", strict=True):
        node.name = module
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", module, "mul"]))
    assert list(onnx2jax.load(proto).params) == params
