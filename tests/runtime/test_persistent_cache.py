"""JAX's persistent cache is keyed by the lowered program, so another process must lower the same one."""

import os
import subprocess
import sys

import onnx

from tests.models import build, normal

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
        return {entry.name for entry in cache.iterdir()}

    first = entries("1")
    assert any("onnx_model" in name for name in first)
    assert entries("2") == first
