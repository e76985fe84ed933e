from dataclasses import replace

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import core
from onnx2jax.lowering import Context, evaluate
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.target import CPU
from onnx2jax.runtime.prepared import _MANY_LAYERS, Preparation
from onnx2jax.runtime.variant import Variant
from tests.models import assert_close, build, normal
from tests.rewrite.graphs import graph_of, tensor, weight


def in_numpy(value, weights, context):
    return Preparation({"key": value}, context).in_numpy(["key"], weights.__getitem__).get("key")


def test_numpy_prepares_what_xla_would():
    w, v = weight("w", 4, 3), weight("v", 3)
    wanted = (core.transpose(w * core.rsqrt(v * v + 1), (1, 0)), (w @ v)[1:], core.pad_axis(w, 0, 1, 2))
    weights = {"w": jax.device_put(normal(4, 3)), "v": normal(3)}
    for value, want in zip(wanted, evaluate(core.Graph((), wanted), Context(), (), weights), strict=True):
        assert_close(in_numpy(value, weights, Context()), want)


@pytest.mark.parametrize(
    ("value", "placed", "context"),
    [
        (-weight("w", 1024, 512), np.asarray, Context()),
        (core.tanh(weight("w", 2)), np.asarray, Context()),
        (-weight("w", 2), lambda w: jax.device_put(w, jax.devices()[0]), Context()),
        (-weight("w", 2), np.asarray, Context(float_type=np.dtype(np.float16))),
    ],
    ids=["large", "no NumPy rule", "committed", "held in another type"],
)
def test_the_rest_is_left_to_xla(value, placed, context):
    assert in_numpy(value, {"w": placed(normal(*value.shape))}, context) is None


@pytest.mark.parametrize("optimize", [False, True])
def test_an_expression_that_is_spelled_twice_is_prepared_for_both_uses(optimize):
    x, w = normal(3), normal(3)
    body = "a = Neg(w) b = Neg(w) c = Mul(x, a) y = Add(c, b)"
    model = onnx2jax.load(build(body, {"x": x}, {"w": w}), optimize=optimize)
    for run in (model, jax.jit(model), model.frozen()):
        assert_close(run(x), -x * w - w)


def test_a_prepared_weight_does_not_follow_its_source():
    x, w = normal(2, 3), normal(1, 3)
    model = onnx2jax.load(build("y = Gemm<transB = 1>(x, w)", {"x": x}, {"w": w}))
    tuned = model.with_params({"w": (given := w.copy())})
    tuned(x)
    given[:] = 0
    assert_close(tuned(x), x @ w.T)


@pytest.mark.parametrize(
    ("form", "rank", "growth"),
    [("one_row", 1, 1), ("direct", 2, 1), ("row_tiles", 2, 2 + 1), ("large_tiles", 2, 4 + 1)],
)
def test_a_kernel_is_not_copied_again_for_its_gradients(form, rank, growth):
    """Winograd's forms keep the plain kernel too, for images that fail their guard."""
    stored = weight("k", 32, 32, *(3,) * rank)
    kernel = core.transpose(stored, (*range(2, rank + 2), 1, 0))
    y = core.conv(tensor(1, *(32,) * rank, 32), kernel, (1,) * rank, (1,) * rank, [(1, 1)] * rank)
    target = replace(CPU, keeps_barriers=True, tuner=lambda choice: form)
    kept = Variant(rewrite(graph_of(y), target), target, Context()).preparation.values.values()
    assert sum(x.size for x in kept if not isinstance(x.op, core.Weight)) == growth * stored.size


def test_layers_that_share_a_recipe_keep_their_own_weights():
    x, weights = normal(3), {f"{name}{i}": normal(3) for i in range(_MANY_LAYERS) for name in "wv"}
    layers = " ".join(
        f"t{i} = Tanh(w{i}) d{i} = Sub(v{i}, t{i}) y{i} = Mul(x, d{i})" for i in range(_MANY_LAYERS)
    )
    model = onnx2jax.load(
        build(layers, {"x": x}, weights, outputs=" ".join(f"y{i}" for i in range(_MANY_LAYERS)))
    )
    for i, y in enumerate(model(x)):
        assert_close(y, x * (weights[f"v{i}"] - np.tanh(weights[f"w{i}"])))
