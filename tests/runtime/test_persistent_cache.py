"""With JAX's cache directory set, a second process finds all that it needs there."""

import gc
import os
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax.lowering import disk
from onnx2jax.runtime.planner import Planner
from tests.models import assert_close, build, normal

_RUN = """
import sys, numpy, onnx2jax
onnx2jax.load(sys.argv[1])(numpy.ones((1, 24, 16, 16), "float32")).block_until_ready()
"""
_BODY = """
    c = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    a, b = Split<axis = 1, num_outputs = 2>(c)
    peak = ReduceMax<keepdims = 0>(a)
    positive = Greater(peak, zero)
    z = If(positive) <then_branch = t () => (u) { u = Mul(a, b) },
                      else_branch = e () => (v) { v = Sub(b, a) }>
    s = Softmax(z)
    y = MatMul(s, matrix)
"""


def test_a_second_process_compiles_nothing_new(tmp_path):
    weights = {"kernel": normal(24, 24, 3, 3), "matrix": normal(16, 4), "zero": normal()}
    onnx.save(build(_BODY, {"x": normal(1, 24, 16, 16)}, weights), path := tmp_path / "model.onnx")
    cache = tmp_path / "cache"

    def entries(hash_seed):
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "PYTHONHASHSEED": hash_seed,
        }
        subprocess.run([sys.executable, "-c", _RUN, path], env=environment, check=True)
        return {
            x.name: x.stat().st_mtime_ns for x in cache.rglob("*") if x.is_file() and "atime" not in x.name
        }

    first = entries("1")
    assert any("onnx_model" in name for name in first)
    assert entries("2") == first


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "folder", lambda: tmp_path)
    return tmp_path


def test_damaged_entries_and_other_weights(folder):
    def check():
        gc.collect()  # which forgets the last model's programs
        x, w = normal(4, 64), normal(64, 64)
        assert_close(onnx2jax.load(build("y = MatMul(x, w)", {"x": x}, {"w": w}))(x), x @ w, 1e-3)

    check()
    entries = sorted(folder.iterdir())
    check()
    assert entries and sorted(folder.iterdir()) == entries
    contents = [x.read_bytes() for x in entries]
    for damaged in ([x[: len(x) // 2] for x in contents], contents[1:] + contents[:1]):
        for path, content in zip(entries, damaged, strict=True):
            path.write_bytes(content)
        check()


def test_a_stored_program_keeps_its_64_bit_constants(folder):
    x, table = np.arange(192)[None], np.arange(192)[None] ** 2 + 2**40
    for _ in range(2):
        gc.collect()
        model = onnx2jax.load(build("p = Mul(x, k) y = Mod(p, m)", {"x": x}, {"k": table, "m": [1009]}))
        assert_close(model(x), x * table % 1009)
        del model


def test_a_stored_plan_spares_the_expansion_and_takes_new_branches(folder, monkeypatch):
    chain = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(1200))
    body = f"kept = Compress(x, mask) t0 = Exp(kept) {chain} y = SequenceConstruct(t1200, kept)"
    x, masks = normal(5), [np.arange(5) < 2, np.arange(5) > 1]
    proto = build(body, {"x": x, "mask": masks[0]})
    onnx2jax.load(proto, buckets=False)(x, masks[0])
    gc.collect()
    model = onnx2jax.load(proto, buckets=False)
    with monkeypatch.context() as patch:
        patch.delattr(Planner, "plan")
        assert_close(model(x, masks[0])[0], np.exp(x[:2]))
    assert_close(model(x, masks[1])[0], np.exp(x[2:]))


def test_there_is_no_folder_unless_jax_has_one():
    assert (disk.folder() is None) == (not jax.config.jax_compilation_cache_dir)
