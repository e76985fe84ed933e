import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime import store
from tests.graphs import agree, assert_same, load, parse, stages
from tests.models import assert_close, f32, normal, session

pytestmark = pytest.mark.filterwarnings("ignore:the model has been compiled for")

# Three reads in a row. Each stage also uses values from every stage before it.
CHAIN = """{name} (float[n] x, int64[1] k) => (kept, top, y, k_again) <float zero = {{0}}> {{
    e = Exp(x) positive = Greater(x, zero) kept = Compress(e, positive)
    top, where = TopK(e, k)
    both = Concat<axis=0>(kept, top) distinct = Unique(both)
    total = ReduceSum(e) y = Mul(distinct, total) k_again = Identity(k)
}}"""
CALLS = [(f32(x), np.array([k])) for x in itertools.product([-1, 2], [-2, 2], [1]) for k in (1, 3)]


def expected(text):
    runtime = session(parse(text))
    return [runtime.run(None, {"x": x, "k": k}) for x, k in CALLS]


def test_any_order_of_values_from_several_threads():
    text = CHAIN.format(name="threads")
    model, want = load(text), expected(text)
    order = list(range(len(CALLS))) * 4
    random.Random(0).shuffle(order)
    with ThreadPoolExecutor(4) as pool:
        for i, got in zip(order, pool.map(lambda i: model(*CALLS[i]), order), strict=True):
            assert_same(got, want[i])


def test_plans_that_were_dropped_are_made_again(monkeypatch):
    monkeypatch.setattr(store, "MAX_PLANNED_NODES", 60)
    text = CHAIN.format(name="evictions")
    model, want = load(text), expected(text)
    for i in (0, 1, 2, 0, 7, 1, 7, 2):
        assert_same(model(*CALLS[i]), want[i])


def test_a_stage_seen_before_is_not_compiled_again():
    model = load("g (float[n] x) => (y) { i = NonZero(x) y = Add(i, i) }")
    model(f32([1, 0, 0]))
    first = stages(model)
    assert_close(model(f32([0, 0, 5])), [[4]])
    assert stages(model) == first
    assert_close(model(f32([0, 1, 5])), [[2, 4]])
    assert stages(model) == first + 1


def test_traced_and_concrete_calls_share_one_tree():
    model = load("g (float[n] x, int64[2] s) => (y) { t = Abs(s) e = Neg(x) y = Reshape(e, t) }")
    x = normal(6)
    for shape in ([2, 3], [3, 2], [2, 3]):
        want = -x.reshape(shape)
        assert_close(jax.jit(lambda x, shape=shape: model(x, shape))(x), want)
        with pytest.raises(onnx2jax.DynamicShapeError):
            jax.jit(model)(x, np.array(shape))
        assert_close(jax.vmap(model, (0, None))(x[None], np.array(shape)), want[None])
        assert_close(model(x, shape), want)


def test_the_error_names_the_node_the_input_and_the_ways_out():
    text = "g (float[n] x, int64[1] k) => (y) { [best] y, i = TopK(x, k) }"
    with pytest.raises(onnx2jax.DynamicShapeError) as caught:
        jax.jit(load(text))(normal(3), np.array([1]))
    for part in ('node "best"', 'input "k", which is traced', "outside jax.jit", 'constants={"k": ...}'):
        assert part in str(caught.value)
    for k, want in ((1, [3]), (2, [3, 2])):
        assert_close(jax.jit(load(text, constants={"k": np.array([k])}))(f32([1, 3, 2])), want)


def test_a_size_that_depends_on_a_traced_key():
    model = load("g () => (y) { r = RandomUniform<shape=[4]>() b = Round(r) y = NonZero(b) }")
    with pytest.raises(onnx2jax.DynamicShapeError, match="depends on rng_key"):
        jax.jit(lambda key: model(rng_key=key))(jax.random.key(0))


def test_plain_grad_goes_through_shapes_that_depend_on_data_and_weights():
    model = load("""g (float[3] x) => (y) <float[3] w = {1, -1, 2}> {
        p = Mul(x, w) n = Neg(p) positive = Greater(p, n) y = Compress(p, positive)
    }""")
    x = f32([1, 2, 3])
    params, gradient = jax.grad(lambda params, x: model.apply(params, x).sum(), (0, 1))(model.params, x)
    assert_same((params["w"], gradient), (f32([1, 0, 3]), f32([1, 0, 2])))
    assert_close(model.apply({"w": f32([-1, 1, -1])}, x), [2])
    with pytest.raises(onnx2jax.DynamicShapeError, match="depends on the weights"):
        jax.jit(lambda params: model.apply(params, x))(model.params)


def test_host_ops_between_reads():
    text = """g (string[n] words, float[n] x) => (kept, y, words_again)
        <float zero = {0}, string[1] a = {"a"}> {
        positive = Greater(x, zero) kept = Compress(words, positive) values = Compress(x, positive)
        is_a = Equal(kept, a) y = Compress(values, is_a) words_again = Identity(words)
    }"""
    words = [np.array(list(letters), object) for letters in ("aba", "bba")]
    agree(text, *itertools.product(words, [f32([1, 2, 3]), f32([-1, 2, 3]), f32([1, 2, -3])]), jit=False)


def test_noise_before_a_read_is_the_same_after_it():
    model = load("""g (float[n] x) => (r, y) {
        r = RandomNormalLike(x) positive = Greater(r, x) y = Compress(r, positive)
    }""")
    for seed in range(3):
        r, y = model(np.zeros(8, np.float32), rng_key=jax.random.key(seed))
        assert_close(y, np.asarray(r)[np.asarray(r) > 0])


def test_a_stream_of_chunks_inside_one_scan():
    """As in a voice detector: a network for each sampling rate, of which only one fits the chunk."""
    text = """g (float[1, n] chunk, float[1, 2] state, int64 rate) => (next) <int64 high = {16000}> {
        is_high = Equal(rate, high)
        features = If(is_high) <
            then_branch = t () => (a) <float[2, 2] w = {1, -1, 0.5, 2}> { a = MatMul(chunk, w) },
            else_branch = e () => (b) <float[1, 2] v = {1, 3}> { b = MatMul(chunk, v) }>
        sum = Add(features, state) next = Tanh(sum)
    }"""
    model, runtime = load(text, constants={"rate": np.array(16000)}), session(parse(text))
    audio, want = normal(50, 1, 2), [np.zeros((1, 2), np.float32)]
    for chunk in audio:
        want += runtime.run(None, {"chunk": chunk, "state": want[-1], "rate": np.array(16000)})

    def stream(audio):
        return jax.lax.scan(lambda state, chunk: (model(chunk, state),) * 2, want[0], audio)[1]

    assert_close(stream(audio), np.stack(want[1:]))
    gradient = jax.grad(lambda audio: stream(audio).sum())(audio)
    assert np.isfinite(gradient).all()
    assert_close(gradient[-1], (1 - want[-1] ** 2) @ f32([[1, -1], [0.5, 2]]).T, 1e-4)
