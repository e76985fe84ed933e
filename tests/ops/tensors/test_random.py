import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, assert_spec_fits, build, check, f32, normal

COUNT = 40_000
# Five standard errors of a mean of COUNT numbers of variance 1.
SLACK = 5 / COUNT**0.5
ONES = np.ones(COUNT, np.float32)


def draw(body, inputs, constants=None, *, key=0, **options):
    model = onnx2jax.load(build(body, inputs, constants, **options))
    results = [np.asarray(y) for y in model.run(inputs, rng_key=jax.random.key(key)).values()]
    assert_spec_fits(model, inputs, results)
    return results


@pytest.mark.parametrize("call", ["RandomNormal<shape=[200, 200], {}>()", "RandomNormalLike<{}>(x)"])
def test_normal(call):
    (y,) = draw("y = " + call.format("mean=3.0, scale=2.0"), {"x": ONES.reshape(200, 200)})
    assert (y.shape, y.dtype) == ((200, 200), np.float32)
    assert (y.mean(), y.std()) == pytest.approx((3, 2), abs=2 * SLACK)
    assert (y > 5).mean() == pytest.approx(0.1587, abs=SLACK / 2)


@pytest.mark.parametrize("call", ["RandomUniform<shape=[40000], {}>()", "RandomUniformLike<{}>(x)"])
def test_uniform(call):
    (y,) = draw("y = " + call.format("low=-1.0, high=3.0"), {"x": ONES})
    assert np.histogram(y, 4, (-1, 3))[0] / COUNT == pytest.approx([0.25] * 4, abs=SLACK / 2)
    assert -1 <= y.min() < y.max() <= 3


@pytest.mark.parametrize(
    ("body", "x", "dtype"),
    [
        ("y = RandomNormalLike(x)", np.float16([1, 2]), np.float16),
        ("y = RandomUniformLike<dtype=16>(x)", np.int32([1, 2]), ml_dtypes.bfloat16),
        ("y = RandomUniformLike(x)", normal(0, 2), np.float32),
        ("y = Bernoulli<dtype=9>(x)", f32(0.5), np.bool_),
    ],
)
def test_types_and_shapes(body, x, dtype):
    (y,) = draw(body, {"x": x}, opset=22)
    assert (y.shape, y.dtype) == (x.shape, dtype)


def test_an_integer_result_is_refused():
    with pytest.raises(onnx2jax.InvalidModelError, match="int32"):
        draw("y = RandomNormalLike(x)", {"x": np.int32([1])})


def test_nodes_keys_and_seeds_each_change_the_numbers():
    def pair(seed, key):
        body = f"a = RandomNormalLike<seed={seed}>(x) b = RandomNormalLike<seed={seed}>(x)"
        return draw(body, {"x": ONES}, outputs="a b", key=key)

    np.testing.assert_array_equal(pair(1.0, 0), pair(1.0, 0))
    correlations = np.corrcoef([*pair(1.0, 0), *pair(1.5, 0), *pair(1.0, 1)])
    assert correlations == pytest.approx(np.eye(6), abs=SLACK)


def test_bernoulli():
    (y,) = draw("y = Bernoulli(x)", {"x": np.tile(np.float16([0, 0.2, 1]), (COUNT, 1))})
    assert y.astype(float).mean(0).tolist() == [0, pytest.approx(0.2, abs=SLACK / 2), 1]


def test_multinomial():
    logits = f32([[-np.inf, np.log(1), np.log(3)], [1e30, 1e30, 0]])
    (y,) = draw(f"y = Multinomial<sample_size={COUNT}>(x)", {"x": logits})
    shares = np.array([np.bincount(row, minlength=3) / COUNT for row in y])
    assert shares == pytest.approx(np.array([[0, 0.25, 0.75], [0.5, 0.5, 0]]), abs=SLACK / 2)
    assert shares[0, 0] == shares[1, 2] == 0


@pytest.mark.parametrize(
    ("opset", "call", "constants"),
    [
        (6, "Dropout<is_test=1>(x)", {}),
        (7, "Dropout<ratio=0.9>(x)", {}),
        (10, "Dropout<ratio=0.9>(x)", {}),
        (12, "Dropout(x, r)", {"r": f32(0.9)}),
        (13, 'Dropout(x, "", t)', {"t": False}),
        (22, "Dropout(x, r, t)", {"r": f32(0), "t": True}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_dropout_that_drops_nothing_draws_nothing(opset, call, constants):
    x = normal(2, 3)
    model = check(
        f"y, m = {call}", {"x": x}, constants, outputs="y m", opset=opset, want=(x, np.ones((2, 3)))
    )
    assert model.outputs[1].dtype == (np.float32 if opset < 10 else np.bool_)
    assert "xor" not in model.lower(x).as_text()


@pytest.mark.parametrize(
    ("opset", "call", "ratio"),
    [(6, "Dropout<ratio=0.25>(x)", 0.25), (12, "Dropout(x, r, t)", 0.25), (22, 'Dropout(x, "", t)', 0.5)],
)
def test_dropout_in_training(opset, call, ratio):
    x = normal(COUNT)
    y, mask = draw(f"y, m = {call}", {"x": x}, {"r": f32(ratio), "t": True}, outputs="y m", opset=opset)
    assert mask.mean() == pytest.approx(1 - ratio, abs=SLACK / 2)
    assert_close(y, x * mask / (1 - ratio))


@pytest.mark.parametrize(
    ("ratio", "training", "values"), [(0.75, True, [0, 4]), (1, True, [0]), (1, False, [1])]
)
def test_dropout_with_a_traced_mode_and_ratio(ratio, training, values):
    inputs = {"x": ONES, "r": f32(ratio), "t": np.array(training)}
    model = onnx2jax.load(build("y = Dropout(x, r, t)", inputs))

    def total(x, r, t):
        y = model(x, r, t, rng_key=jax.random.key(0))
        return y.sum(), y

    gradient, y = jax.jit(jax.grad(total, has_aux=True))(*inputs.values())
    assert np.unique(y).tolist() == values
    np.testing.assert_array_equal(gradient, y)


def test_dropout_refuses_an_impossible_ratio():
    with pytest.raises(onnx2jax.InvalidModelError, match="ratio"):
        draw("y = Dropout(x, r, t)", {"x": ONES}, {"r": f32(1.5), "t": True})
