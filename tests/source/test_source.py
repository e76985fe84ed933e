"""Written source as a whole. The differential tests run each operator through it."""

import subprocess
import sys

import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal, onnxruntime
from tests.networks import WIDTH, residual
from tests.source.modules import written

X = normal(3, WIDTH)


def assert_passes_ruff(net):
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select=E,F,W,I,B,UP,SIM"]
    done = subprocess.run([*command, "--line-length=110", net.path], capture_output=True, text=True)
    assert not done.returncode, done.stdout


def test_layers_are_one_function_in_a_loop_at_any_size():
    proto = residual(6)
    net, x = written(onnx2jax.load(proto)), normal(7, WIDTH)
    assert net.text.count("tanh") == 1 and "for " in net.text and "onnx2jax" not in net.text.split('"""')[2]
    assert_close(jax.jit(net.apply)(net.load_params(), x), *onnxruntime(proto, {"x": x}), 1e-4)
    assert_passes_ruff(net)


def test_another_head_and_a_pruned_layer():
    net = written(onnx2jax.load(residual(3)))
    shapes = {(WIDTH, 5): (WIDTH, 9), (WIDTH, 4 * WIDTH): (WIDTH, 3), (4 * WIDTH, WIDTH): (3, WIDTH)}
    params = jax.tree.map(lambda w: normal(*shapes.get(w.shape, w.shape)), net.load_params())
    assert net.apply(params, X).shape == (3, 9)
    assert all(g.any() for g in jax.tree.leaves(jax.grad(lambda p: net.apply(p, X).sum())(params)))


@pytest.mark.parametrize(
    "names",
    [
        ("lambda", "jnp", "params", "None"),
        ('"""\nraise SystemExit\n"""', "a\\", "{0}{x}", "'); import os #"),
        ("a.b", "a_b", "a/b", "A.b"),
        ("\u2126", "\u03a9", "1", "a\x00\r\u2028"),
        ("file", "allow_pickle", "../w", "w.npy"),
    ],
)
def test_names_are_data(names):
    x, w, v, y = names
    proto = build("h = MatMul(x, w) y = MatMul(h, v)", {"x": X}, {"w": normal(WIDTH, 4), "v": normal(4, 2)})
    want, graph = onnxruntime(proto, {"x": X}), proto.graph
    graph.input[0].name = graph.node[0].input[0] = graph.name = graph.node[0].name = proto.doc_string = x
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = w
    graph.initializer[0].name = graph.node[0].input[1] = w
    graph.initializer[1].name = graph.node[1].input[1] = v
    graph.output[0].name = graph.node[1].output[0] = y
    net = written(onnx2jax.load(proto))
    assert_close(net.apply(net.load_params(), X), *want, 1e-4)
    assert_passes_ruff(net)


def test_loops_and_branches():
    body = """
        peak = ReduceMax<keepdims=0>(x) positive = Greater(peak, zero)
        z = If(positive) <then_branch = t () => (u) { u = MatMul(x, w) },
                          else_branch = e () => (v) { v = Neg(x) }>
        y, rows = Scan<num_scan_inputs=1,
            body = b (s, row) => (next, out) { next = Add(s, row) out = Sin(next) }>(start, z)
    """
    proto = build(
        body,
        {"x": X},
        {"w": normal(WIDTH, WIDTH), "zero": f32(0), "start": normal(WIDTH)},
        outputs="y rows",
        symbolic=False,
    )
    net = written(onnx2jax.load(proto))
    for x in (X, -abs(X)):
        for got, want in zip(net.apply(net.load_params(), x), onnxruntime(proto, {"x": x}), strict=True):
            assert_close(got, want, 1e-4)
    assert_passes_ruff(net)


def test_random_numbers_are_the_models_own():
    model, key = onnx2jax.load(build("r = RandomNormalLike(x) y = Add(x, r)", {"x": X})), jax.random.key(3)
    net = written(model)
    assert_close(net.apply(net.load_params(), X, key=key), model(X, rng_key=key))


def test_a_refusal_names_the_node_and_leaves_old_files(tmp_path):
    (path := tmp_path / "net.py").write_text("mine")
    model = onnx2jax.load(build("h = Relu(x) [where] i = NonZero(h) y = Neg(i)", {"x": X}))
    with pytest.raises(onnx2jax.Error, match=r"where.*outputs=\[.h.\]"):
        model.save(path)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["mine"]
    model.cut(outputs=["h"]).save(path)
    assert (tmp_path / "net.npz").exists() and "def apply" in path.read_text()


def test_a_maximum_keeps_a_nan():
    x = normal(1, 1100, 4)
    x[0, ::100, 1] = np.nan
    text = "y = ReduceMax(x, last) z = MaxPool<kernel_shape=[4]>(x)"
    net = written(onnx2jax.load(build(text, {"x": x}, {"last": [-1]}, outputs="y z")))
    for got in jax.jit(net.apply)(net.load_params(), x):
        assert_close(got, x.max(-1, keepdims=True))


def test_a_size_that_a_table_decides():
    mask, x = np.arange(40) % 3 > 0, normal(45)
    net = written(onnx2jax.load(build("y = Compress(x, mask)", {"x": x}, {"mask": mask})))
    assert_close(net.apply(net.load_params(), x), x[:40][mask])


def test_the_argmin_of_doubles_under_jit():
    x = f32([[3, 1, 1], [2, np.nan, 0]])
    net = written(onnx2jax.load(build("d = Cast<to=11>(x) e = Exp(d) y = ArgMin<axis=1>(e)", {"x": x})))
    assert jax.jit(net.apply)(net.load_params(), x).tolist() == [[1], [1]]


def test_whole_quotients_tie_before_an_argmax():
    x, constants = f32([41, 61, 82, 7]), {"a": f32([-2009, 8540, -2870, -294]), "b": f32(7)}
    text = "p = Div(a, x) q = Div(p, b) r = Sub(q, z) y = ArgMax(r)"
    net = written(onnx2jax.load(build(text, {"x": x, "z": (z := f32([-7, 20, -5, -6]))}, constants)))
    assert jax.jit(net.apply)(net.load_params(), x, z).tolist() == [0]


def test_an_empty_tile():
    x = normal(2, 1, 3)
    net = written(onnx2jax.load(build("y = Tile(x, n)", {"x": x}, {"n": [0, 2, 1]}, symbolic=False)))
    assert net.apply(net.load_params(), x).shape == (0, 2, 3)
