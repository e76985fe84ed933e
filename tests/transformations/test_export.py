import jax
import numpy as np
import pytest
from jax import export

import onnx2jax
from tests.models import assert_close, build, normal, onnxruntime

X = normal(2, 4, 6, 6)
BODY = """
    a = Conv<group=4, pads=[1,1,1,1]>(x, depthwise) b = Conv(a, dense) c = MaxPool<kernel_shape=[2,2]>(b)
    d = MaxPool<kernel_shape=[2,2], dilations=[2,1]>(c) shape = Shape<end=2>(d)
    target = Concat<axis=0>(shape, rest) e = Reshape(d, target) y = Softmax(e)
"""
PROTO = build(
    BODY, {"x": X}, {"depthwise": normal(4, 1, 3, 3), "dense": normal(5, 4, 3, 3) / 9, "rest": [-1]}
)
MODEL = onnx2jax.load(PROTO)


def stablehlo(model, x, platform):
    return export.export(jax.jit(lambda m, x: m(x)), platforms=[platform])(model, x).mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("model", [MODEL, MODEL.frozen(X)], ids=["plain", "frozen"])
def test_cpu_strategies_stay_off_other_targets(model, platform):
    assert "feature_group_count = 4" not in stablehlo(model, X, "cpu")
    text = stablehlo(model, X, platform)
    assert text.count("stablehlo.convolution") == 2
    assert "feature_group_count = 4" in text and "reduce_window" in text
    assert "optimization_barrier" not in text and "custom_call" not in text


def test_attention_is_blocked_only_on_cpu():
    x = np.zeros((1, 4, 1024, 8), np.float32)
    model = onnx2jax.load(build("y = Attention(x, x, x)", {"x": x}, opset=23))
    assert "stablehlo.while" in stablehlo(model, x, "cpu")
    assert "stablehlo.while" not in stablehlo(model, x, "cuda")


@pytest.mark.parametrize(
    ("shape", "other"), [("b, 4, 6, 6", (3, 4, 6, 6)), ("b, 4, h + 5, 2 * w + 4", (1, 4, 7, 8))]
)
def test_a_symbolic_export_survives_serialization(shape, other):
    spec = jax.ShapeDtypeStruct(export.symbolic_shape(shape), np.float32)
    exported = export.export(jax.jit(lambda x: MODEL(x)), platforms=["cpu", "cuda", "tpu"])(spec)
    restored = export.deserialize(exported.serialize())
    for x in (X, normal(*other)):
        assert_close(restored.call(x), *onnxruntime(PROTO, {"x": x}))


def test_params_as_arguments_and_their_gradient_survive_serialization():
    exported = export.export(jax.jit(MODEL.apply))(MODEL.params, X)
    restored = export.deserialize(exported.serialize(vjp_order=1))
    got, want = (
        jax.jit(jax.grad(lambda p, f=f: f(p, X)[..., 0].sum()))(MODEL.params)
        for f in (restored.call, MODEL.apply)
    )
    jax.tree.map(assert_close, got, want)


def test_a_trace_holds_only_the_likeliest_program():
    assert "platform_index" not in str(jax.jit(lambda x: MODEL(x)).trace(X).jaxpr)
