import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal

UNIQUE = "y first inverse counts"


def unique(attributes):
    return f"y, first, inverse, counts = Unique{attributes}(x)"


@pytest.mark.parametrize(
    "x", [integers(0, 2, 2, 3, 4), f32([0, np.nan, -0.0, 2]), np.zeros((2, 2), bool), normal(2, 0)], ids=str
)
def test_nonzero(x):
    loaded = check("y = NonZero(x)", {"x": x})
    assert loaded.outputs[0].shape[0] == x.ndim


def test_nonzero_of_a_scalar_has_no_coordinates():
    check("y = NonZero(x)", {"x": f32(3)}, want=np.zeros((0, 1)))


def test_nonzero_of_ones_is_a_range():
    body = "s = Shape(x) ones = ConstantOfShape<value = int64[1] {1}>(s) y = NonZero(ones)"
    loaded = check(body, {"x": normal(2000)})
    assert list(map(str, loaded.outputs[0].shape)) == ["1", "x0"]
    assert_close(jax.jit(loaded)(normal(2000)), [np.arange(2000)])


def test_a_traced_count_is_refused():
    loaded = onnx2jax.load(build("y = NonZero(x)", {"x": normal(3)}))
    with pytest.raises(onnx2jax.DynamicShapeError):
        jax.jit(loaded)(normal(3))


@pytest.mark.parametrize("attributes", ["", "<axis=-1>", "<axis=0>"])
@pytest.mark.parametrize("condition", [[1, 0, 1], [0, 0]], ids=str)
def test_compress(attributes, condition):
    check(f"y = Compress{attributes}(x, c)", {"x": normal(3, 4), "c": np.bool_(condition)})


def test_compress_is_differentiable_in_its_data():
    c = np.bool_([1, 0, 1])
    loaded = onnx2jax.load(build("y = Compress(x, c)", {"x": normal(3), "c": c}))
    assert_close(jax.grad(lambda x: loaded(x, c).sum())(normal(3)), [1, 0, 1])


@pytest.mark.parametrize(
    ("body", "c", "want"),
    [
        ("s = Shape(x) t = Compress(s, c)", np.bool_([1, 0, 1]), ["x0", "x2"]),
        ("t = Unique<sorted=0>(c)", [4, 2, 4], ["4", "2"]),
        ("n = NonZero(c) t = Squeeze(n)", [0, 0, 7, 7], ["2", "3"]),
    ],
)
def test_known_operands_give_known_shapes(body, c, want):
    loaded = check(f"{body} y = ConstantOfShape(t)", {"x": normal(2, 3, 4)}, {"c": c})
    assert list(map(str, loaded.outputs[0].shape)) == want


@pytest.mark.parametrize("attributes", ["", "<sorted=0>", "<axis=0>", "<axis=-1, sorted=0>"])
def test_unique(attributes):
    x = integers(0, 2, 3, 2, 3, dtype=np.float32)[[0, 1, 0, 2, 1]][..., [2, 0, 2, 1]]
    check(unique(attributes), {"x": x}, outputs=UNIQUE)


def test_unique_merges_zeros_and_nans():
    want = ([0, np.nan], [1, 0], [1, 0, 0, 1], [2, 2])
    check(unique(""), {"x": f32([np.nan, 0, -0.0, -np.nan])}, outputs=UNIQUE, want=want)


def test_unique_of_nothing():
    check(unique(""), {"x": normal(0)}, outputs=UNIQUE, want=([], [], [], []))


def test_unique_strings():
    check(unique("<sorted=0>"), {"x": np.array(["b", "a", "b", ""], object)}, outputs=UNIQUE)
