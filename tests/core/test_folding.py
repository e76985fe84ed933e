"""Arithmetic on shapes is done during expansion, and must equal what a run would give."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, normal

CONSTANTS = {"zero": [0], "one": [1], "two": [2], "seven": [7], "minus": [-1]}
SIZES = "s = Shape(x) h = Gather(s, zero) w = Slice(s, minus, two)"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("n = Add(h, w)", "x0 + x1"),
        ("t = Mul(h, two) n = Sub(t, h)", "x0"),
        ("t = Add(h, one) n = Div(t, two)", "(x0 + 1)//2"),
        ("t = Neg(h) u = Div(t, two) n = Abs(u)", "x0//2"),
        ("n = Mod(h, two)", "x0 - 2*(x0//2)"),
        ("n = Min(h, w)", "min(x0, x1)"),
        ("n = Max(h, seven)", "max(x0, 7)"),
        ("t = Cast<to=6>(h) u = Mul(t, t) n = Cast<to=7>(u)", "x0*x0"),
        ("e = Equal(h, minus) n = Where(e, one, w)", "x1"),
        ("n = ReduceProd(s)", "x0*x1"),
        ("t = Size(x) n = Unsqueeze(t, zero)", "x0*x1"),
    ],
)
def test_a_size_computed_from_shapes(body, text):
    graph = f"{SIZES} {body} shape = Concat<axis=0>(n, two) y = ConstantOfShape(shape)"
    model = check(graph, {"x": normal(5, 3)}, CONSTANTS)
    assert str(model.outputs[0].shape) == f"({text}, 2)"
    assert onnx2jax.infer_shapes(build(graph, {"x": normal(5, 3)}, CONSTANTS))["n"].dtype == np.int64


def test_negative_sizes_divide_as_integers_do():
    body = f"{SIZES} d = Sub(h, seven) q = Div(d, two) r = Mod(d, two) y = Concat<axis=0>(q, r)"
    check(body, {"x": normal(4, 3)}, CONSTANTS, want=np.array([-1, 1]))


def test_shapes_are_computed_in_64_bits():
    check(f"{SIZES} t = Mul(h, big) y = Div(t, big)", {"x": normal(5, 3)}, CONSTANTS | {"big": [2**40]})


def test_broadcasting_and_boolean_results():
    inputs = {"x": normal(2, 1), "z": normal(4, 1, 3)}
    specs = onnx2jax.infer_shapes(build("c = Less(x, w) y = Where(c, x, z)", inputs, {"w": normal(3)}))
    assert (specs["c"].dtype, str(specs["c"].shape)) == (np.bool_, "(x0, 3)")
    assert (specs["y"].dtype, str(specs["y"].shape)) == (np.float32, "(z0, broadcast(x0, z1), 3)")


def test_the_sum_of_a_mask_of_ones_is_a_size():
    body = """
        s = Shape(x) ones = ConstantOfShape<value=int64[1] {1}>(s) counts = ReduceSum(ones, one)
        n = Gather(counts, zero) flat = Reshape(n, minus) y = ConstantOfShape(flat)
    """
    model = onnx2jax.load(build(body, {"x": normal(2, 5)}, CONSTANTS))
    assert jax.jit(model)(normal(2, 5)).shape == (5,)


@pytest.mark.parametrize("is_constant", [False, True])
def test_bytes_shift_alike_at_load_and_in_a_run(is_constant):
    given, zero = {"a": np.uint8([255] * 5), "b": np.uint8([0, 7, 8, 33, 255])}, {"z": np.uint8([0])}
    inputs, constants = (zero, given) if is_constant else (zero | given, {})
    body = 's = BitShift<direction="RIGHT">(a, b) y = Add(s, z)'
    y = onnx2jax.load(build(body, inputs, constants))(**inputs)
    np.testing.assert_array_equal(y, [255, 1, 0, 0, 0])
