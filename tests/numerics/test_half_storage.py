"""On a GPU, activations are stored in 16 bits, but not what needs the precision or range of float32."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal, onnxruntime
from tests.targets import for_cuda, pretending, signatures

f16, bf16 = np.float16, ml_dtypes.bfloat16
# The type of the file, `dtype=`, and how a program's text spells the 16-bit type.
WAYS = [(np.float32, bf16, "bf16"), (f16, None, "f16")]


def on_gpu(body, inputs, constants=None, *, dtype=None, opset=21, outputs="y"):
    """The result with a GPU's rewrites, and the program for CUDA."""
    model = onnx2jax.load(build(body, inputs, constants, opset=opset, outputs=outputs), dtype=dtype)
    with pretending("gpu"):
        return jax.tree.map(f32, model(**inputs)), for_cuda(model, inputs)


def exact(body, inputs, constants):
    inputs, constants = (
        jax.tree.map(lambda x: f32(x) if x.dtype == f16 else x, x) for x in (inputs, constants)
    )
    return onnxruntime(build(body, inputs, constants), inputs)[0]


def stored(text):
    return re.findall(r"reduce_precision .* tensor<(\w+f16)>", text)


@pytest.mark.parametrize(("declared", "dtype", "name"), WAYS)
@pytest.mark.parametrize(
    "block",
    [
        "p{i} = MatMul(h{i}, w) s{i} = Add(h{i}, p{i}) h{j} = Relu(s{i})",
        "n{i} = LayerNormalization(h{i}, b) p{i} = MatMul(n{i}, w) h{j} = Add(h{i}, p{i})",
        "p{i} = MatMul(h{i}, w) s{i} = Add(h{i}, p{i}) h{j} = LayerNormalization(s{i}, b)",
    ],
    ids=["resnet", "norm first", "norm last"],
)
def test_each_residual_is_stored_in_16_bits(block, declared, dtype, name, monkeypatch):
    monkeypatch.setattr("onnx2jax.lowering.repeats._MIN_NODES", np.inf)  # so that the text has every layer
    body = f"h0 = Gemm(x, w, b) {' '.join(block.format(i=i, j=i + 1) for i in range(3))} y = Neg(h3)"
    inputs = {"x": normal(5, 40, dtype=declared)}
    weights = {"w": normal(40, 40, dtype=declared) / 8, "b": normal(40, dtype=declared)}
    got, text = on_gpu(body, inputs, weights, dtype=dtype)
    assert stored(text) == [f"5x40x{name}"] * 3
    assert set(signatures(text, "dot_general")) == {(name,) * 3}
    assert {types[0] for types in signatures(text, "reduce(")} <= {"f32"}
    assert_close(got, exact(body, inputs, weights), 8 * float(ml_dtypes.finfo(dtype or declared).eps))


@pytest.mark.parametrize(("declared", "dtype", "name"), WAYS)
def test_a_recurrent_layer_reads_and_stacks_16_bits_and_keeps_its_state(declared, dtype, name):
    body, inputs = "y = LSTM<hidden_size=8>(x, w, r)", {"x": normal(7, 3, 40, dtype=declared)}
    weights = {"w": normal(1, 32, 40, dtype=declared) / 8, "r": normal(1, 32, 8, dtype=declared) / 4}
    got, text = on_gpu(body, inputs, weights, dtype=dtype)
    assert {types[:2] for types in signatures(text, "dot_general")} == {(name, name)}
    (loop,) = (line for line in text.splitlines() if "stablehlo.while" in line)
    assert f"7x3x32x{name}" in loop and f"7x3x8x{name}" in loop and "<3x8xf32" in loop
    assert_close(got, exact(body, inputs, weights), 4 * float(ml_dtypes.finfo(dtype or declared).eps))


def test_a_product_that_the_file_widens_stays_wide():
    inputs, weights = {"x": normal(2, 40, dtype=f16)}, {"w": normal(40, 40, dtype=f16)}
    _, text = on_gpu("a = Cast<to=1>(x) b = Cast<to=1>(w) y = MatMul(a, b)", inputs, weights)
    assert signatures(text, "dot_general") == [("f32",) * 3]


# `p` and `q` are both `x`, and `q` comes a product later. So a value made of `p` and read with `q` is stored.
TWO_PRODUCTS = "p = MatMul(x, eye) q = MatMul(p, eye)"
X = f32([[3, 300], [-2, 400]])


@pytest.mark.parametrize(
    ("steps", "want"),
    [
        ("s = Mul(p, p) y = Div(s, q)", X),
        ("s = Mul(p, huge) t = Add(s, q) y = Div(t, huge)", X),
        ("s = ReduceSumSquare(p) t = Div(s, q) y = Div(t, q)", (X * X).sum() / X / X),
    ],
)
@pytest.mark.parametrize(("declared", "dtype"), [(f16, None), (np.float32, f16)])
def test_nothing_is_stored_that_could_overflow_float16(steps, want, declared, dtype):
    constants = {"eye": np.eye(2, dtype=declared), "huge": declared(3e4)}
    got, _ = on_gpu(f"{TWO_PRODUCTS} {steps}", {"x": X.astype(declared)}, constants, dtype=dtype)
    assert_close(got, want, 2e-3)


def test_a_float32_residual_is_not_made_to_fit_float16():
    body = f"{TWO_PRODUCTS} s = Add(p, far) t = Add(s, q) y = Sub(t, far)"
    got, _ = on_gpu(body, {"x": X, "far": f32([1e5, 1e5])}, {"eye": np.eye(2, dtype="f")}, dtype=f16)
    assert_close(got, 2 * X)


@pytest.mark.parametrize(
    ("steps", "other", "want"),
    [
        ("s = Add(p, z) t = Add(s, q) y = Softmax(t)", [[1000, 1000.5]] * 2, [[0.3775, 0.6225]] * 2),
        ("s = Add(p, z) t = Add(s, q) f = Floor(t) y = Sub(f, z)", [[1001, 1003]] * 2, [[2, 2]] * 2),
        ("s = Add(p, z) t = Add(s, q) y = Sin(t)", [[1001, 1003]] * 2, np.sin([[1003, 1005]] * 2)),
        ("s = Add(p, least) t = Mul(s, q) y = Mul(t, z)", [[0, 0]] * 2, [[0, 0]] * 2),
    ],
    ids=["scores", "positions", "angles", "mask"],
)
def test_what_needs_float32_is_not_stored_in_bfloat16(steps, other, want):
    constants = {"eye": np.eye(2, dtype="f"), "least": np.finfo("f").min}
    got, _ = on_gpu(
        f"{TWO_PRODUCTS} {steps}", {"x": np.ones((2, 2), "f"), "z": f32(other)}, constants, dtype=bf16
    )
    assert_close(got, want, 2**-8)


def test_a_loops_state_keeps_its_precision():
    body = """y, rows = Scan<num_scan_inputs=1, body = b (s, row) => (next, out) {
        p = MatMul(row, eye) next = Add(s, p) q = MatMul(next, eye) out = Sub(next, q) }>(start, x)"""
    inputs = {"start": f32([512, 512]), "x": np.ones((8, 2), "f")}
    (got, _), _ = on_gpu(body, inputs, {"eye": np.eye(2, dtype="f")}, dtype=bf16, outputs="y rows")
    assert got.tolist() == [520, 520]  # in steps of 1, which bfloat16 would lose


@pytest.mark.parametrize("columns", [1, 2])
def test_positions_are_multiplied_in_float32(columns):
    """That is how exporters spell the angles of a rotary embedding."""
    positions, frequencies = np.arange(3000, 3008).reshape(-1, columns), abs(normal(columns, 4))
    body = "f = Cast<to=1>(x) angles = MatMul(f, w) y = Cos(angles)"
    got, _ = on_gpu(body, {"x": positions}, {"w": frequencies}, dtype=bf16)
    assert_close(got, np.cos(positions @ frequencies), 2**-7)


def test_gradients_pass_through_what_is_stored():
    body, x = f"{TWO_PRODUCTS} r = Relu(p) y = Mul(r, q)", f32([[1, 2], [-3, 4]])
    model = onnx2jax.load(build(body, {"x": x}, {"eye": np.eye(2, dtype="f")}), dtype=bf16)
    with pretending("gpu"):
        assert_close(jax.grad(lambda x: model(x).astype("f").sum())(x), 2 * np.maximum(x, 0))
