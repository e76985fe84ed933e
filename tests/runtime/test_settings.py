"""A call follows JAX's settings, whatever was called before it."""

import gc
import weakref
from functools import partial

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime.store import COMPILED
from tests.models import assert_close, build, normal

W, B = normal(300, 4) / 16, normal(4)
STRICT = {
    "ranks": partial(jax.numpy_rank_promotion, "raise"),
    "types": partial(jax.numpy_dtype_promotion, "strict"),
    "leaks": jax.checking_leaks,
    "transfers": partial(jax.transfer_guard, "disallow"),
}


def layer(**options):
    body = "p = MatMul(x, w) s = Add(p, b) y = Softmax(s)"
    return onnx2jax.load(build(body, {"x": normal(2, 300)}, {"w": W, "b": B}), **options)


@pytest.mark.parametrize("setting", STRICT)
def test_strict_settings(setting):
    model = layer()
    for rows in (1, 2, 3, 5):
        x = jax.device_put(normal(rows, 300))
        with STRICT[setting]():
            results = model(x), jax.jit(lambda model, x: model(x))(model, x)
        for y in results:
            assert_close(y, jax.nn.softmax(x @ W + B))


def test_an_export_after_a_call_holds_the_program_of_its_own_platform():
    run, x = jax.jit(layer()), normal(1, 300)
    run(x)
    texts = {name: jax.export.export(run, platforms=[name])(x).mlir_module() for name in ("cpu", "tpu")}
    assert "algorithm" in texts["cpu"] and "algorithm" not in texts["tpu"]


def test_no_precision_follows_jax():
    model, x = layer(precision=None), normal(8, 300)
    for name in ("highest", "high"):
        with jax.default_matmul_precision(name):
            assert f"precision = [{name.upper()}, {name.upper()}]" in model.lower(x).as_text()


def test_what_a_model_made_goes_with_it():
    model = layer(optimize=False, buckets=True, input_shapes={"x": ("rows", 300)})
    for rows in (1, 2, 3, 5):
        model(normal(rows, 300))
    store = weakref.ref(model._program.store)
    del model
    gc.collect()
    assert store() is None
    assert all(owner() is not None for owner, _ in COMPILED._entries)


def test_noise_is_fresh_in_a_direct_call_and_needs_a_key_under_a_trace():
    model, x, key = (
        onnx2jax.load(build("n = RandomNormalLike(x) y = Add(x, n)", {"x": B})),
        B,
        jax.random.key(0),
    )
    assert not np.isin(model(x), model(x)).any()
    assert_close(jax.jit(lambda x, key: model(x, rng_key=key))(x, key), model(x, rng_key=key))
    with pytest.raises(onnx2jax.InputError, match="rng_key"):
        jax.jit(model)(x)


def test_a_frozen_model_has_the_gradients_of_its_source():
    weights = {"k": normal(8, 8, 3, 3), "b": normal(8)}
    model, x = (
        onnx2jax.load(build("y = Conv(x, k, b)", {"x": normal(1, 8, 9, 9)}, weights)),
        normal(1, 8, 9, 9),
    )
    gradient = jax.grad(lambda model: (model(x) ** 2).sum())
    jax.tree.map(
        partial(assert_close, tolerance=1e-4), gradient(model.frozen(x)).params, gradient(model).params
    )
    assert_close(jax.tree.map(lambda leaf: 2 * leaf, model.frozen(x))(x), 2 * model(x), 1e-4)


def test_a_buffer_has_no_gradient():
    stored = {"s": normal(4), "b": normal(4), "mean": normal(4), "var": 1 + abs(normal(4))}
    model = onnx2jax.load(build("y = BatchNormalization(x, s, b, mean, var)", {"x": normal(2, 4)}, stored))
    gradient = jax.grad(lambda model: (model(normal(2, 4)) ** 2).sum())(model)
    assert all(x.any() for x in gradient.params.values())
    assert gradient.buffers.keys() == {"mean", "var"} and not any(x.any() for x in gradient.buffers.values())


def test_weights_are_prepared_inside_a_named_axis():
    x, k = normal(2, 1, 3, 5, 5), normal(4, 3, 1, 1)
    model = onnx2jax.load(build("y = Conv(x, k)", {"x": x[0]}, {"k": k}))
    assert_close(jax.vmap(model, axis_name="batch")(x), np.einsum("nbchw,oc->nbohw", x, k[..., 0, 0]))
