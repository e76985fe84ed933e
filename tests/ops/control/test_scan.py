import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import agree, assert_same, load, program
from tests.models import assert_close, f32, normal

BODY = "body = b (s, u, v) => (next, p, q) { m = Mul(s, u) next = Add(m, v) p = Tanh(next) q = Sub(u, v) }"


def scanning(attributes=""):
    return f"""g (float[a, b] first, float[c, d, e] x, float[f, h, k] z) => (last, y, w) {{
        last, y, w = Scan(first, x, z) <num_scan_inputs = 2, {attributes} {BODY}>
    }}"""


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("attributes", "x", "z"),
    [
        ("", (4, 2, 3), (4, 2, 3)),
        ("scan_input_directions = [1, 0], scan_output_directions = [0, 1],", (4, 2, 3), (4, 2, 3)),
        (
            "scan_input_axes = [1, -1], scan_output_axes = [-1, 1], scan_input_directions = [0, 1],",
            (2, 4, 3),
            (2, 3, 4),
        ),
    ],
)
def test_axes_and_directions(attributes, x, z, opset):
    agree(scanning(attributes), (normal(2, 3), normal(*x), normal(*z)), opset=opset)


def test_no_steps():
    first, empty = normal(2, 3), normal(0, 2, 3)
    assert_same(load(scanning())(first, empty, empty), (first, empty, empty))


def test_gradient_batching_and_a_symbolic_length():
    model, first, x = load(scanning()), normal(2, 3), normal(5, 4, 2, 3)
    gradient = jax.vmap(jax.grad(lambda first, x: model(first, x, x)[0].sum()), (None, 0))
    assert_close(gradient(first, x), x.prod(1))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("t, 2, 3"), np.float32)
    exported = jax.export.export(jax.jit(model))(first, spec, spec)
    assert_same(exported.call(first, x[0], x[1]), model(first, x[0], x[1]))


def test_lengths_must_agree():
    with pytest.raises(onnx2jax.ShapeError, match="lengths"):
        load(scanning())(normal(2, 3), normal(4, 2, 3), normal(5, 2, 3))


def test_a_body_that_reads_values():
    text = """g (float[t, n] x) => (y) {
        y = Scan(x) <num_scan_inputs = 1, body = b (u) => (v) { i = NonZero(u) v = ReduceSum<keepdims=0>(i) }>
    }"""
    agree(text, (f32([[1, 0, 1], [0, 1, 0]]),), (f32([[1, 0, 1], [1, 1, 1]]),), jit=False)


def test_a_moving_window():
    text = """g (float[n] x, int64[t, 1] starts) => (y) <int64[1] two = {2}> {
        y = Scan(starts) <num_scan_inputs = 1, body = b (start) => (sum) {
            end = Add(start, two) window = Slice(x, start, end) sum = ReduceSum(window)
        }>
    }"""
    x, inside = normal(5), np.array([[0], [3], [1]])
    assert "scan[" in program(agree(text, (x, inside)), x, inside)
    agree(text, (x, inside + 1), (x, inside), (x, inside - 2), jit=False)


@pytest.mark.parametrize("lengths", ['""', "lengths"])
def test_opset_8(lengths):
    text = f"""g (int64[n] lengths, float[n, 2] first, float[n, t, 2] x, float[n, t, 2] z) => (last, y, w) {{
        last, y, w = Scan({lengths}, first, x, z) <num_scan_inputs = 2, directions = [0, 1], {BODY}>
    }}"""
    inputs = np.array([4, 2, 1]), normal(3, 2), normal(3, 4, 2), normal(3, 4, 2)
    want = [inputs[1].copy(), np.zeros((3, 4, 2)), np.zeros((3, 4, 2))]
    for row, length in enumerate(inputs[0] if lengths == "lengths" else [4] * 3):
        for t in range(length):
            u, v = inputs[2][row, t], inputs[3][row, length - 1 - t]
            want[0][row] = want[0][row] * u + v
            want[1][row, t], want[2][row, t] = np.tanh(want[0][row]), u - v
    assert_same(jax.jit(load(text, opset=8))(*inputs), want)
