"""Many threads on one model, and many models in one process."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import core
from onnx2jax.runtime import executable, store
from onnx2jax.runtime.program import Program
from tests.models import assert_close, build, normal

W = normal(4, 4)


def dense(body="y = Gemm<transB = 1>(x, w)"):
    return build(body, {"x": W}, {"w": W})


@pytest.fixture
def eager_switching():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


@pytest.mark.filterwarnings("ignore:the model has been compiled")
@pytest.mark.parametrize("staged", [False, True])
def test_eight_threads_with_mixed_shapes(eager_switching, staged):
    rest = "y = Compress<axis = 0>(z, keep)" if staged else "y = Identity(z)"
    inputs = {"x": W, "keep": np.ones(4, bool)}
    model = onnx2jax.load(build(f"z = Gemm<transB = 1>(x, w) {rest}", inputs, {"w": W}))
    together = threading.Barrier(8)

    def work(seed):
        rng = np.random.default_rng(seed)
        together.wait()
        for rows in rng.integers(1, 4, 30):
            x, keep = rng.standard_normal((rows, 4), np.float32), rng.random(rows) < 0.7
            assert_close(model(x, keep), (x @ W.T)[keep] if staged else x @ W.T)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def census():
    gc.collect()
    kinds = Program, store.Store, executable.Executable, core.Node
    objects = gc.get_objects()
    return {kind.__name__: sum(type(x) is kind for x in objects) for kind in kinds} | {
        "arrays": len(jax.live_arrays()),
        "executables": len(jax.devices()[0].client.live_executables()),
    }


def test_dropping_200_models_gives_their_memory_back():
    def use(i):
        model = onnx2jax.load(dense(f"y = Gemm<transB = 1, alpha = {i}.0>(x, w)"))
        if i % 40 == 0:
            assert_close(model(W), i * W @ W.T)

    use(0)
    before = census()
    for i in range(1, 201):
        use(i)
    # A count may fall, when a bounded cache drops what an earlier test left there.
    assert {kind: n for kind, n in census().items() if n > before[kind]} == {}


@pytest.mark.parametrize("body", ["y = Gemm<transB = 1>(x, w)", "z = Gemm<transB = 1>(x, w) y = NonZero(z)"])
def test_weights_go_at_once_without_the_cycle_collector(body):
    gc.collect()
    before = len(jax.live_arrays())
    gc.disable()
    try:
        model = onnx2jax.load(dense(body))
        model(W), model(W)
        weight = weakref.ref(model.params["w"])
        del model
        assert weight() is None
        assert len(jax.live_arrays()) == before
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:the model has been compiled")
@pytest.mark.parametrize("body", ["y = Neg(x)", "z = NonZero(x) y = Neg(z)"], ids=["one step", "two steps"])
@pytest.mark.parametrize("run", [lambda f, x: f(x), lambda f, x: f(x, rng_key=jax.random.key(0))])
def test_all_models_together_keep_a_bounded_number_of_executables(monkeypatch, body, run):
    cost = store.MAX_COMPILED_NODES // executable.MAX_EXECUTABLES
    monkeypatch.setattr(store, "COMPILED", store.Lru(3 * cost))
    jax.random.key(0)  # the first key compiles programs of JAX's own, which must not count
    models, before = [onnx2jax.load(dense(body), optimize=choice) for choice in (False, True)], census()
    for rows in (1, 2, 3, 4, 1):
        for model in models:
            x = normal(rows, 4)
            assert_close(run(model, x), -np.array(x.nonzero()) if "NonZero" in body else -x)
    assert census()["executables"] - before["executables"] <= 4


def test_a_cache_drops_the_entry_unused_for_longest():
    cache = store.Lru(2)
    assert [cache.add("a", 1), cache.add("b", 2), cache.add("a", 3), cache.get("a")] == [1, 2, 1, 1]
    cache.add("c", 4)
    assert [cache.get(key) for key in "abc"] == [1, None, 4]


def test_a_cache_weighs_its_entries_and_keeps_the_last_whatever_it_costs():
    cache = store.Lru(5)
    for key, cost in (("a", 2), ("b", 2), ("c", 3)):
        cache.add(key, key, cost)
    assert [cache.get(key) for key in "abc"] == [None, "b", "c"]
    cache.add("d", "d", 9)
    assert [cache.get(key) for key in "bcd"] == [None, None, "d"]
