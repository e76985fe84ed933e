import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, integers


def codes(*shape, dtype=np.uint8):
    return integers(0, 256, *shape, dtype=dtype)


def exact_product(a, b, a_zero, b_zero):
    return (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "a_zero_shape", "b_zero_shape"),
    [
        ((3, 5), (5, 4), (), (4,)),
        ((3, 5), (5, 4), (3,), (1,)),
        ((2, 3, 5), (2, 5, 4), (2, 3, 1), (2, 1, 4)),
        ((5,), (5, 4), (1,), (4,)),
        ((3, 0), (0, 4), (), ()),
    ],
)
def test_zero_points_per_row_and_column(a_shape, b_shape, a_zero_shape, b_zero_shape):
    a, b = codes(*a_shape), codes(*b_shape, dtype=np.int8)
    az, bz = codes(*a_zero_shape), codes(*b_zero_shape, dtype=np.int8)
    want = exact_product(a, b, az[:, None] if az.ndim == 1 < a.ndim else az, bz)
    check("y = MatMulInteger(a, b, az, bz)", {"a": a, "az": az}, {"b": b, "bz": bz}, want=want)


def test_sums_beyond_float32_are_exact():
    a, b = integers(200, 256, 2, 3001, dtype=np.uint8), integers(200, 256, 3001, 3, dtype=np.uint8)
    check("y = MatMulInteger(a, b)", {"a": a}, {"b": b}, want=exact_product(a, b, 0, 0))


def test_a_zero_point_cannot_vary_along_the_sum():
    model = build("y = MatMulInteger(a, b, z)", {"a": codes(3, 5)}, {"b": codes(5, 4), "z": codes(1, 5)})
    with pytest.raises(onnx2jax.ShapeError, match="A's zero point"):
        onnx2jax.load(model)


@pytest.mark.parametrize("shape", [(), (4,)])
@pytest.mark.parametrize("a_shape", [(2, 3, 20), (20,)])
def test_qlinear_matmul(shape, a_shape):
    constants = {
        "sa": f32(0.02), "za": np.uint8(120),
        "b": codes(20, 4), "sb": f32(integers(10, 30, *shape) / 1000), "zb": codes(*shape),
        "sy": f32(0.4), "zy": np.uint8(131),
    }  # fmt: skip
    check("y = QLinearMatMul(a, sa, za, b, sb, zb, sy, zy)", {"a": codes(*a_shape)}, constants)


def test_ties_round_before_the_zero_point_is_added():
    constants = {"one": f32(1), "zero": np.uint8(0), "b": np.uint8([[1]]), "two": f32(2), "z": np.uint8(1)}
    body = "y = QLinearMatMul(a, one, zero, b, one, zero, two, z)"
    check(body, {"a": np.uint8([[1], [3], [5]])}, constants, want=np.uint8([[1], [3], [3]]))


@pytest.mark.parametrize(
    ("attributes", "kernel"),
    [
        ("pads=[1,0,2,1], strides=[2,1]", (6, 4, 3, 3)),
        ("group=4, dilations=[2,1], pads=[1,1,1,1]", (4, 1, 3, 3)),
        ('group=2, auto_pad="SAME_LOWER"', (6, 2, 2, 1)),
    ],
)
def test_convolutions_pad_with_the_zero_point(attributes, kernel):
    x, channels = {"x": codes(2, 4, 7, 6)}, kernel[0]
    constants = {"zx": np.uint8(100), "w": codes(*kernel), "zw": np.uint8(130)}
    check(f"y = ConvInteger<{attributes}>(x, w, zx, zw)", x, constants)
    constants |= {"sx": f32(0.02), "sw": f32(integers(10, 30, channels) / 1000), "sy": f32(0.3)}
    constants |= {"zy": np.uint8(127), "b": integers(-9000, 9000, channels, dtype=np.int32)}
    check(f"y = QLinearConv<{attributes}>(x, sx, zx, w, sw, zw, sy, zy, b)", x, constants)


def test_a_kernel_zero_point_per_channel():
    x, w, zero = codes(1, 3, 4), codes(2, 3, 1), np.uint8([5, 200])
    want = exact_product(w[:, :, 0], x, zero[:, None], 0)
    check('y = ConvInteger(x, w, "", z)', {"x": x}, {"w": w, "z": zero}, want=want)


@pytest.mark.parametrize(("zero", "buffers"), [(0, {"w"}), (1, {"w", "z"})])
def test_long_zero_points_are_constants_if_all_are_0(zero, buffers):
    x, weights = (
        np.ones((2, 3), np.uint8),
        {"w": np.full((3, 200), 5, np.int8), "z": np.full(200, zero, np.int8)},
    )
    model = onnx2jax.load(build('y = MatMulInteger(x, w, "", z)', {"x": x}, weights))
    assert set(model.buffers) == buffers
    np.testing.assert_array_equal(model(x), np.full((2, 200), 3 * (5 - zero)))
