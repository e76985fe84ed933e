"""Direct calls whose sizes keep changing."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime.bounded.direct import RETURNS, DirectCalls
from onnx2jax.runtime.executable import Executable
from onnx2jax.runtime.store import COMPILED
from tests.graphs import assert_same, load, parse, stages
from tests.models import assert_close, build, f32, normal, session
from tests.padded import in_buckets

SOFTMAX = "g (float[n, m] x) => (float[n, m] y) { y = Softmax(x) }"
POSITIVE = """g (float[n] x) => (float[?] y) <float zero = {0}> {
    keep = Greater(x, zero)  z = Compress(x, keep)  y = Softmax(z)
}"""


def programs(model):
    entries = dict(COMPILED._entries).items()
    return sum(
        owner() is model._program.store and isinstance(x, Executable) for (owner, _), (x, _) in entries
    )


def direct_calls(program):
    return program.store.planned(DirectCalls, DirectCalls)


def stream(text, calls, **options):
    """Every call gives ONNX Runtime's result."""
    model, reference = load(text, **options), session(parse(text))
    for call in calls:
        inputs = dict(zip((x.name for x in model.inputs), call, strict=True))
        results = list(model.run(inputs).values())
        assert_same(results, reference.run(None, inputs))
        assert all(isinstance(y, jax.Array) for y in jax.tree.leaves(results))
    return model


def test_later_sizes_share_a_program():
    model = stream(SOFTMAX, [[normal(3, m)] for m in range(2, 40)])
    assert (stages(model), programs(model)) == (2, 3)


def test_buckets_can_be_turned_off():
    assert stages(stream(SOFTMAX, [[normal(3, m)] for m in range(2, 7)], buckets=False)) == 5


def test_a_size_that_keeps_coming_back_earns_an_exact_program():
    sizes = [2, 3, *(m for other in range(RETURNS) for m in (9, 10 + other))]
    model = stream(SOFTMAX, [[normal(3, m)] for m in sizes])
    assert stages(model) == 2
    model(normal(3, 9))
    assert stages(model) == 3


def test_only_the_axes_that_vary_are_padded_and_equal_ones_share_a_symbol():
    text = "g (float[a, b] x, float[c, d] w) => (float[a, d] y) { y = MatMul(x, w) }"
    model = stream(text, [[normal(5, n), normal(n, 5)] for n in (2, 3, 4)])
    (((x, w), _),) = direct_calls(model._program)._patterns._entries
    assert x[1].shape[0] == w[1].shape[1] == 5 and x[1].shape[1] == w[1].shape[0] != 4


def test_sizes_of_0_and_1_keep_their_meaning():
    text = "g (float[n] a, float[m] b) => (float[?] y) { y = Add(a, b) }"
    stream(
        text,
        [[normal(n), normal(m)] for n, m in [(2, 2), (3, 3), (4, 4), (1, 5), (6, 1), (0, 1), (0, 0), (7, 7)]],
    )


def test_a_count_that_depends_on_data_costs_no_compilation():
    model = stream(
        POSITIVE, [[np.where(np.arange(30) < n, abs(normal(30)), -1)] for n in (1, 2, 3, 0, *range(4, 31))]
    )
    assert programs(model) == 4


def test_a_count_that_keeps_coming_back_earns_an_exact_program():
    model = stream(POSITIVE, [[f32(np.arange(9) < n)] for n in (1, 2, *[5] * RETURNS)])
    before = stages(model)
    stream(POSITIVE, [[f32(np.arange(9) < n)] for n in (5, 5, 6, 7, 8, 9)])
    assert stages(model) == before + 2  # the second plan, for 6, shows that the count varies again


def test_a_count_with_a_huge_natural_bound_is_read_and_bucketed():
    text = """g (float[n] x) => (float[?, ?] y) <float zero = {0}, int64[1] one = {1}> {
        keep = Greater(x, zero)  z = Compress(x, keep)  column = Unsqueeze(z, one)  y = Sub(z, column)
    }"""
    model = stream(text, [[f32(np.arange(100_000) < n) * abs(normal(100_000))] for n in range(2, 12)])
    assert programs(model) <= 5


def test_a_model_that_does_no_arithmetic_gets_no_huge_bucket():
    text = "g (float[a, b, c, d] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"
    model = stream(text, [[normal(n, n + 1, n + 2, n + 3), np.array([n, -1])] for n in (2, 3, 4, 5)])
    assert direct_calls(model._program).obstacle is None


def test_a_size_with_no_bound_is_read_and_bounds_do_not_cut_it():
    text = """g (int64[1] count) => (float[?] y) <float[1] x = {2}> { [grow] y = Expand(x, count) }"""
    model = stream(text, [[np.array([n])] for n in (1, 2, 3, 9, 0, 77)], bounds={"grow_size": 4})
    assert programs(model) <= 5


@pytest.mark.parametrize(
    ("body", "good", "bad", "message"),
    [
        ("y = Reshape(x, pairs)", (4, 6, 8), 9, "the numbers of elements differ"),
        ("y = Gather(x, last)", (7, 8, 9), 6, "index 6 is out of range"),
        ("y, i = TopK(x, last)", (7, 8, 9), 5, "cannot take the top 6"),
    ],
)
def test_a_shape_error_is_not_lost(body, good, bad, message):
    model = onnx2jax.load(build(body, {"x": normal(1)}, {"pairs": [2, -1], "last": [6]}))
    for n in good:
        model(normal(n))
    assert stages(model) == 2
    with pytest.raises(onnx2jax.ShapeError, match=message):
        model(normal(bad))


def test_wrong_inputs_do_not_turn_the_buckets_off():
    model = onnx2jax.load(build("y = Reshape(x, pairs)", {"x": normal(1)}, {"pairs": [2, -1]}))
    for n in range(3, 30, 2):
        with pytest.raises(onnx2jax.ShapeError):
            model(normal(n))
    assert [model(normal(n)).shape for n in range(2, 20, 2)] == [(2, n) for n in range(1, 10)]
    assert stages(model) == 2


def test_an_operator_that_chooses_by_a_size_gets_a_program_for_each_side():
    text = """g (float[n] x) => (float[?] y) <int64[1] five = {5}, int64[1] end = {99}> {
        length = Shape(x)  start = Sub(length, five)  y = Slice(x, start, end)
    }"""
    assert stages(stream(text, [[normal(n)] for n in (8, 9, 7, 3, 4, 12, 2, 5)])) == 2


def test_a_model_that_cannot_be_padded_stays_exact_and_says_why():
    model = load("g (float[1, n, 1] x) => (float[1, n, 2] y) { [spectrum] y = DFT(x) }")
    with pytest.warns(UserWarning, match='cannot be padded: node "spectrum": a Fourier transform'):
        for n in range(2, 18):
            assert_close(model(x := normal(1, n, 1))[0, :, 0], np.fft.fft(x[0, :, 0]).real, 1e-4)
    assert stages(model) == 16


def test_a_key_gives_one_sample_whatever_the_bucket():
    model, x, key = (
        load("g (float[n, m] x) => (float[n, m] y) { y = RandomNormalLike(x) }"),
        normal(3, 5),
        jax.random.key(4),
    )
    assert_close(in_buckets(model, {"x": x}, key)[0][0], model(x, rng_key=key))


def test_traces_and_gradients_stay_exact():
    model = stream(SOFTMAX, [[normal(3, m)] for m in (2, 3, 4)])
    x, y = normal(3, 5), normal(3, 6)
    assert_close(jax.grad(lambda x: model(x)[0, 0])(x), jax.grad(lambda x: jax.nn.softmax(x)[0, 0])(x))
    assert_close(jax.jit(lambda: model(y))(), jax.nn.softmax(y))


def test_debugging_nans_does_not_stop_at_the_padding():
    with jax.debug_nans(True):
        stream("g (float[n] x) => (float[n] y) { y = Div(x, x) }", [[normal(n)] for n in (2, 3, 5)])


def test_threads_and_pickles_share_the_buckets():
    model, xs = load(SOFTMAX), [normal(3, m) for m in range(2, 50)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(xs, pool.map(pickle.loads(pickle.dumps(model)), xs), strict=True):
            assert_close(y, np.exp(x) / np.exp(x).sum(1, keepdims=True))
    assert programs(model) <= 6
