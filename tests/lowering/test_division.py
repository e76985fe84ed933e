import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import onnx2jax
from onnx2jax.lowering import division
from tests.models import build, f32, normal
from tests.padded import cropped, poisoned

pytestmark = pytest.mark.as_users

DIVISORS = np.arange(1, 129, dtype=np.float32)
WHOLE = np.tile(np.arange(1, 41, dtype=np.float32)[:, None], (1, 128))
equal = np.testing.assert_array_equal


def broadcasting(divide):
    return lambda x, y: divide(*jnp.broadcast_arrays(x, y))


@pytest.mark.parametrize("divide", [division.divide, division._in_float64], ids=["CPU", "GPU"])
@pytest.mark.parametrize("shape", [(), (1, 1), (40,), (90, 60), (20, 1, 9, 30)])
def test_xla_finds_no_shortcut(divide, shape):
    x, a, b = f32(41 * np.resize(np.arange(1, 100), shape)), f32(41), f32(61)
    divide = broadcasting(divide)

    def forms(xs, y):
        return {
            "constant": (divide(xs, a), x / a),
            "broadcast": (divide(xs, y), x / a),
            "known numerator": (divide(x, y), x / a),
            "both known": (divide(jnp.full(shape, a), a), 1),
            "both broadcast": (divide(jnp.full(shape, y + y), y), 2),
            "quotient above": (divide(divide(xs, b), y), x / b / a),
            "quotient below": (divide(xs, divide(y, b)), x / (a / b)),
            "square root": (divide(xs, jnp.sqrt(y * y)), x / a),
            "mapped numerator": (jax.vmap(lambda x: divide(x, y))(jnp.stack([xs, xs])), x / a),
            "mapped divisor": (jax.vmap(lambda y: divide(xs, y))(jnp.stack([y, y])), x / a),
        }

    for name, (got, want) in jax.jit(forms)(x, a).items():
        equal(got, np.broadcast_to(want, got.shape), name)


@pytest.mark.parametrize("divide", [division.divide, division._in_float64], ids=["CPU", "GPU"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_quotient_is_the_nearest_float(divide, dtype):
    numbers = np.concatenate([normal(200, dtype=dtype), np.array([0, -0.0, np.inf, np.nan], dtype)])
    with jax.enable_x64(dtype == np.float64), np.errstate(all="ignore"):
        equal(jax.jit(broadcasting(divide))(numbers[:, None], numbers), numbers[:, None] / numbers)


def test_a_quotient_has_derivatives_and_a_transpose():
    x, y = normal(5), abs(normal(5)) + 1
    check_grads(division.divide, (x, y), 2, eps=1e-2)
    equal(jax.linear_transpose(lambda x: division.divide(x, y), x)(x)[0], x / y)


@pytest.mark.parametrize(("platform", "is_wide"), [("cuda", True), ("tpu", False), ("cpu", False)])
def test_only_a_gpu_divides_in_float64(platform, is_wide):
    exported = jax.export.export(jax.jit(division.divide), platforms=[platform])(normal(3), normal(3))
    assert ("f64" in exported.mlir_module()) == is_wide


WAYS = {
    "directly": lambda model, x: model(x),
    "closed over": lambda model, x: jax.jit(lambda x: model(x))(x),
    "all closed over": lambda model, x: jax.jit(lambda: model(x))(),
    "mapped": lambda model, x: jax.jit(jax.vmap(model))(np.stack([x, x]))[1],
    "differentiated": lambda model, x: jax.jit(lambda m, x: jax.vjp(lambda m, x: m(x), m, x)[0])(model, x),
    "padded": lambda model, x: cropped(model.padded(poisoned(x, {0: 45}))),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("optimize", [True, False])
def test_whole_quotients_and_means_stay_whole(way, optimize):
    x = WHOLE * DIVISORS
    body = """
        a = Div(x, k) low = Floor(a) high = Ceil(a)
        wide = Unsqueeze(a, one) copies = Expand(wide, times)
        mean = ReduceMean<keepdims=0>(copies, one)
        rows = Transpose<perm=[0, 2, 1]>(copies)
        pooled = AveragePool<kernel_shape=[41]>(rows) pool = Squeeze(pooled, two)
        looped = Scan<num_scan_inputs=1, body = step (row) => (out) {q = Div(row, k) out = Floor(q)}>(x)
        y = Concat<axis=1>(a, low, high, mean, pool, looped)
    """
    proto = build(body, {"x": x}, {"k": DIVISORS, "one": [1], "two": [2], "times": [1, 41, 1]})
    equal(WAYS[way](onnx2jax.load(proto, optimize=optimize), x), np.tile(WHOLE, 6))


def test_the_mean_of_ones_is_one_at_every_length():
    model = onnx2jax.load(build("y = ReduceMean<keepdims=0>(x)", {"x": normal(3)}))
    mean = jax.jit(jax.vmap(lambda n: model.padded(onnx2jax.Padded(np.ones(128, np.float32), {0: n})).data))
    equal(mean(np.arange(1, 129)), np.ones(128))
