"""`with_remat` changes memory and the size of a program, and no result or gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal, onnxruntime
from tests.networks import RESIDUAL, SHAPES, WIDTH, residual, stack

X, KEY = normal(3, WIDTH), jax.random.key(0)


def loss(model, x):
    return jnp.sin(model(x, rng_key=KEY)).sum()


def assert_same(model, loss=loss, x=X, policy=None):
    run = jax.jit(jax.value_and_grad(loss, allow_int=True))
    (got, ours), (want, theirs) = run(model.with_remat(policy), x), run(model, x)
    assert_close(got, want, 1e-4)
    assert ours.params.keys() == theirs.params.keys()
    for name, gradient in theirs.params.items():
        np.testing.assert_allclose(ours.params[name], gradient, rtol=1e-3, atol=1e-4 * abs(gradient).max())


def compiled(model, rows=512):
    return jax.jit(jax.grad(loss)).lower(model, normal(rows, WIDTH)).compile()


def test_equal_layers_are_compiled_once_and_keep_little():
    few, many = (onnx2jax.load(residual(n)) for n in (6, 12))
    plain, lean = compiled(many), compiled(many.with_remat())
    assert lean.as_text().count("tanh(") == compiled(few.with_remat()).as_text().count("tanh(")
    assert lean.memory_analysis().temp_size_in_bytes < 0.4 * plain.memory_analysis().temp_size_in_bytes


NETWORKS = {
    "equal": lambda: residual(4),
    "alternating": lambda: stack(lambda i: RESIDUAL.replace("Tanh", ["Tanh", "Erf"][i % 2]), 6, SHAPES),
    "one that differs in a constant": lambda: stack(
        lambda i: RESIDUAL.replace("Tanh", f"LeakyRelu<alpha={0.5 if i == 2 else 0.1}>"), 5, SHAPES
    ),
    "a value that all read": lambda: stack(
        RESIDUAL.replace("Tanh(u@)", "Mul(u@, gate)"),
        3,
        SHAPES,
        first="h0 = MatMul(x, start) gate = MatMul(x, up0)",
    ),
    "one weight in all": lambda: stack(RESIDUAL.replace("up@", "up0"), 4, SHAPES),
    "skips": lambda: stack(lambda i: RESIDUAL.replace("Add($h", f"Sum($h, h{i // 2}"), 6, SHAPES),
    "dropout": lambda: stack(
        RESIDUAL.replace("t@ = Tanh(u@)", "t@ = Dropout(u@, half, yes)"), 4, SHAPES, half=f32(0.5), yes=True
    ),
    "no repeats": lambda: stack(
        lambda i: f"u@ = MatMul($h, w@) $y = {['Tanh', 'Sin', 'Erf'][i]}(u@)", 3, {"w": (WIDTH, WIDTH)}
    ),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_results_and_gradients_stay(name):
    assert_same(onnx2jax.load(NETWORKS[name]()))


def test_with_a_policy_adapters_and_padding():
    model = onnx2jax.load(residual(3)).with_lora("up*", rank=2, rng_key=KEY)
    model = model.with_params({name: normal(*w.shape) for name, w in model.params.items()})

    def padded(model, x):
        return jnp.sin(model.padded(onnx2jax.Padded(x, {0: 2})).data).sum()

    assert_same(model, padded, policy=jax.checkpoint_policies.dots_saveable)
    with pytest.raises(onnx2jax.InputError, match="policy must be"):
        model.with_remat("dots")


def test_running_statistics_stay():
    layer = "u@ = MatMul($h, w@) n@ = BatchNormalization(u@, g@, b@, mean@, var@) $y = Tanh(n@)"
    variances = {f"var{i}": f32(np.arange(WIDTH) + i + 1) for i in range(3)}
    shapes = {"w": (WIDTH, WIDTH), **dict.fromkeys(("g", "b", "mean"), (WIDTH,))}
    model = onnx2jax.load(stack(layer, 3, shapes, **variances))

    def training(model, x):
        y, statistics = model.apply_training(model.params, x)
        return jnp.sin(y).sum() + sum(jnp.cos(s).sum() for s in statistics.values())

    assert_same(model, training, normal(16, WIDTH))


def test_mixed_precision_keeps_16_bits():
    def kept(**options):
        model, x = onnx2jax.load(residual(4), **options), normal(4096, WIDTH)
        _, back = jax.eval_shape(lambda params: jax.vjp(lambda p: model.apply(p, x), params), model.params)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(back))

    assert kept(dtype=jnp.bfloat16) < 0.7 * kept()


def test_very_many_small_layers_run_as_a_loop():
    proto = stack("u@ = MatMul($h, w@) t@ = Tanh(u@) $y = Add($h, t@)", 350, {"w": (WIDTH, WIDTH)})
    for w in proto.graph.initializer[2:]:
        w.raw_data = f32(0.02 * normal(WIDTH, WIDTH)).tobytes()
    model = onnx2jax.load(proto)
    assert model.lower(X).as_text().count("tanh") < 5
    assert_close(model(X), *onnxruntime(proto, {"x": X}), 1e-3)


def test_a_long_elementwise_chain():
    body = " ".join(f"h{i + 1} = {['Sin', 'Tanh', 'Cos'][i * i % 7 % 3]}(h{i})" for i in range(300))
    proto = build(body, {"h0": X}, outputs="h300")
    assert_close(onnx2jax.load(proto)(X), *onnxruntime(proto, {"h0": X}))
