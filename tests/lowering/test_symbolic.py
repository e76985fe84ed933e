"""Exports with symbolic sizes, called at several sizes beside ONNX Runtime."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.lowering import symbolic
from tests.models import assert_close, build, f32, normal, onnxruntime

X = {"x": normal(1, 2, 8)}
CONSTANTS = {
    "w2": normal(2, 2, 2),
    "w3": normal(2, 2, 3),
    "table": normal(1, 2, 12),
    "scales": f32([1, 1, 1.5]),
    "zero": [0],
    "two": [2],
    "three": [3],
    "minus_two": [-2],
    "axis": np.int64(2),
    "flat": [0, -1],
    "crops": [0, 0, -2, 0, 0, -2],
}
POOL = "p = MaxPool<kernel_shape=[2], strides=[2]>(x)"
POSITIONS = "n = Shape<start=2>(x) t = Slice(table, zero, n, two)"


def model_of(body):
    return build(body, X, {name: value for name, value in CONSTANTS.items() if name in body})


def exported(model, *constraints, shape="1, 2, n"):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, constraints=constraints), np.float32)
    return jax.export.export(jax.jit(lambda x: model(x)))(spec)


def check(body, *constraints, sizes=(11, 14)):
    proto = model_of(body)
    artifact = exported(onnx2jax.load(proto), *constraints)
    for x in (normal(1, 2, n) for n in sizes):
        assert_close(artifact.call(x), *onnxruntime(proto, {"x": x}))


@pytest.mark.parametrize(
    "body",
    [
        "a = Conv<strides=[2]>(x, w3)",
        'a = Conv<strides=[2], auto_pad="SAME_UPPER">(x, w3)',
        "a = AveragePool<kernel_shape=[3], strides=[2], ceil_mode=1>(x)",
        "a = Slice(x, two, minus_two, two, three)",
        "a = ConvTranspose<strides=[2], output_shape=[23]>(x, w3)",
        f"{POOL} t = ConvTranspose<strides=[2], pads=[0,1]>(p, w3) a = Concat<axis=2>(t, x)",
        f'{POOL} a = Resize<mode="linear">(p, , scales)',
        f"{POOL} s = Softmax(p) c = CumSum<reverse=1>(s, axis) h = Hardmax(p) a = Add(c, h)",
        "p = MaxPool<kernel_shape=[1], strides=[2]>(x) "
        "c = Conv<strides=[2], pads=[1,1]>(x, w3) a = Add(p, c)",
    ],
)
def test_a_computed_size_can_be_broadcast_to_and_reshaped(body):
    check(f"{body} m = ReduceMax(a, two) d = Sub(a, m) y = Reshape(d, flat)", sizes=(11, 12))


def test_a_slice_may_be_empty():
    check("y = Slice(x, two, minus_two, two, three)", sizes=(1, 4, 5))


def test_the_example_has_a_free_height_and_width():
    model = onnx2jax.load(Path(__file__).parents[2] / "examples/shapes.onnx")
    artifact = exported(model, shape="b, 1, h, w")
    assert str(artifact.out_avals[0].shape) == "(b, 3, h, w)"
    for x in (normal(1, 1, 9, 14), normal(2, 1, 12, 7)):
        assert_close(artifact.call(x), model(x), 1e-4)


def test_a_minimum_needs_no_constraint():
    check(f"{POSITIONS} y = Concat<axis=2>(t, x)")


@pytest.mark.parametrize(
    ("body", "constraint"),
    [
        (f"{POSITIONS} y = Add(x, t)", "n <= 12"),
        (f"{POSITIONS} y = Concat<axis=1>(x, t)", "n <= 12"),
        ("y = Pad(x, crops)", "n - 4 >= 0"),
        ("v, i = TopK(x, three) y = Neg(v)", "n >= 3"),
    ],
)
def test_the_error_names_a_constraint_that_works(body, constraint):
    with pytest.raises(onnx2jax.ShapeError, match=re.escape(f'add the constraint "{constraint}"')):
        exported(onnx2jax.load(model_of(body)))
    check(body, constraint, sizes=(7,))


def test_a_constraint_makes_two_sizes_equal():
    body = f"{POOL} t = ConvTranspose<strides=[2]>(p, w2) y = Concat<axis=1>(t, x)"
    with pytest.raises(onnx2jax.ShapeError, match="expressions such as"):
        exported(onnx2jax.load(model_of(body)))
    check(body, "2 * floordiv(n, 2) >= n", sizes=(6,))


def test_a_constraint_decides_a_branch():
    branches = (
        "then_branch = t () => (float[] a) { a = Neg(x) }, else_branch = e () => (float[] b) "
        "{ b = Concat<axis=1>(x, x) }"
    )
    check(f"n = Shape<start=2>(x) c = Greater(n, three) y = If<{branches}>(c)", "n >= 4", sizes=(5,))


def test_a_constraint_does_not_outlive_its_export():
    model = onnx2jax.load(model_of("y = Gather<axis=2>(x, axis)"))
    x = normal(1, 2, 3)
    assert_close(exported(model, "n >= 3").call(x), x[..., 2])
    with pytest.raises(onnx2jax.ShapeError, match="n >= 3"):
        exported(model)


def test_bounds():
    a, b = jax.export.symbolic_shape("a, b", constraints=["a >= 3", "a <= 512"])
    assert list(map(symbolic.bounds, (a, 2 * a + 1, b, b // 2))) == [
        (3, 512),
        (7, 1025),
        (1, np.inf),
        (0, np.inf),
    ]
