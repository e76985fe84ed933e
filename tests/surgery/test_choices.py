import pickle

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal
from tests.surgery.saved import assert_saves

X, W, BIAS = normal(2, 8), normal(8, 8), normal(8)
FREQUENCIES = f32(10000.0 ** -np.linspace(0, 1, 8))
WEIGHTS = {"val_3": W, "fc.bias": BIAS, "table": FREQUENCIES}
PROTO = build('p = MatMul(x, val_3) h = Add(p, "fc.bias") y = Mul(h, table)', {"x": X}, WEIGHTS)


def test_module_names_serve_everywhere_but_in_the_file(tmp_path):
    model = pickle.loads(pickle.dumps(onnx2jax.load(PROTO, names="module", trainable=["*.weight"])))
    tuned = model.with_params({"fc.weight": 2 * W})
    assert_close(tuned(X), (2 * X @ W + BIAS) * FREQUENCIES)
    for name in ("fc.weight", "val_3"):
        assert_close(model.run({"x": X}, edits={name: lambda w: 2 * w})["y"], tuned(X))
    saved = onnx.load(assert_saves(tuned, {"x": X}, tmp_path))
    assert [x.name for x in saved.graph.initializer] == list(WEIGHTS) and saved.graph.node == PROTO.graph.node


@pytest.mark.parametrize(("names", "weight"), [("module", "fc.weight"), ("file", "val_3")])
def test_adapters_are_named_after_their_weight(tmp_path, names, weight):
    model = onnx2jax.load(PROTO, names=names).with_lora([weight], rank=2, rng_key=jax.random.key(0))
    assert model.summary().weights.keys() == {*model.params, *model.buffers}
    assert model.cut(outputs=["p"]).summary().weights.keys() == {weight, *model.params}
    again = onnx2jax.load(assert_saves(model, {"x": X}, tmp_path), trainable=["*_lora_[AB]"])
    assert list(again.params) == list(model.params) == [f"{weight}_lora_A", f"{weight}_lora_B"]


def test_learned_leaves_out_a_computed_table():
    model = onnx2jax.load(PROTO, trainable="learned")
    assert (list(model.params), list(model.buffers)) == (["val_3", "fc.bias"], ["table"])
    assert onnx2jax.load(PROTO).params.keys() == onnx2jax.load(PROTO, trainable=None).params.keys()
    assert onnx2jax.load(PROTO).params.keys() == model.params.keys()


def test_patterns_leave_out_statistics():
    stored = {f"norm.{name}": abs(BIAS) for name in ("s", "b", "mean", "var")}
    proto = build('y = BatchNormalization(x, "norm.s", "norm.b", "norm.mean", "norm.var")', {"x": X}, stored)
    assert list(onnx2jax.load(proto, trainable=["norm.*"]).params) == ["norm.s", "norm.b"]
    assert not onnx2jax.load(proto, trainable=[]).params


def test_a_choice_of_nothing_is_reported():
    with pytest.raises(onnx2jax.InputError, match=r'closest are: "fc.bias".*names="module"'):
        onnx2jax.load(PROTO, trainable=["fc.weight"])
    with pytest.warns(UserWarning, match='closest are: "table"') as caught:
        assert not onnx2jax.load(PROTO, trainable=lambda name: name.endswith("tables")).params
    assert caught[0].filename == __file__


def with_a_number_and_statistics():
    stored = {f"norm.{name}": abs(BIAS) for name in ("s", "b", "mean", "var")} | {"norm.k": f32(2**0.5)}
    body = 'h = BatchNormalization(x, "norm.s", "norm.b", "norm.mean", "norm.var") y = Mul(h, "norm.k")'
    return build(body, {"x": X}, stored)


@pytest.mark.parametrize(
    ("patterns", "params"),
    [
        (["*"], {"norm.s", "norm.b"}),
        (["*", "norm.k"], {"norm.s", "norm.b", "norm.k"}),
        (["*.k"], {"norm.k"}),
        (["norm.mean"], {"norm.mean"}),
    ],
)
def test_what_was_not_learned_can_be_named(patterns, params):
    model = onnx2jax.load(with_a_number_and_statistics(), trainable=patterns)
    assert model.params.keys() == params
    assert all(np.any(x) for x in jax.grad(lambda p: model.apply(p, X).sum())(model.params).values())


def test_what_cannot_be_named():
    with pytest.raises(onnx2jax.InputError, match="matches no param"):
        onnx2jax.load(with_a_number_and_statistics(), trainable=["*.mean"])
    with pytest.raises(onnx2jax.InputError, match="decides a shape"):
        onnx2jax.load(build('y = Resize(x, "", k)', {"x": X}, {"k": f32([1, 2])}), trainable=["k"])


def test_the_summary_says_what_was_left_out():
    model = onnx2jax.load(PROTO, trainable=["val_3"])
    reasons = {"fc.bias": "left out by trainable=", "table": "a table that a formula gave"}
    assert model.summary().not_params == reasons
    assert model.cut(outputs=["h"]).summary().not_params.keys() == {"fc.bias"}
    adapted = model.with_lora(["val_3"], rank=1, rng_key=jax.random.key(0))
    assert adapted.summary().not_params == reasons | {"val_3": "frozen by with_lora"}
