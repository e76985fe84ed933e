import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal

GEOMETRIES = [
    "kernel_shape=[3,2], strides=[2,2], pads=[1,0,2,1]",
    "kernel_shape=[3,2], strides=[2,3], pads=[1,1,0,1], ceil_mode=1",
    "kernel_shape=[2,3], dilations=[2,1], pads=[1,0,1,1]",
    'kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_LOWER"',
]


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_pools(geometry):
    body = f"""a, i = MaxPool<{geometry}>(x) b, j = MaxPool<{geometry}, storage_order=1>(x)
        c = AveragePool<{geometry}>(x) d = AveragePool<{geometry}, count_include_pad=1>(x)
        e = LpPool<{geometry}, p=3>(x)"""
    with_ties = integers(-3, 2, 2, 3, 7, 8, dtype=np.float32)
    check(body, {"x": with_ties}, outputs="a i b j c d e")


def test_padding_never_wins_a_maximum():
    x = np.full((1, 1, 3), -128, np.int8)
    want = np.full((1, 1, 4), -128), np.array([[[0, 0, 1, 2]]])
    check("y, i = MaxPool<kernel_shape=[2], pads=[1,1]>(x)", {"x": x}, outputs="y i", want=want)


def test_the_maximum_of_only_padding_is_minus_infinity():
    body = "y = MaxPool<kernel_shape=[2], dilations=[2], pads=[1,1]>(x)"
    check(body, {"x": normal(1, 1, 1)}, want=np.full((1, 1, 1), -np.inf, np.float32))


def test_valid_padding_ignores_ceil_mode():
    body = 'y = MaxPool<kernel_shape=[2], strides=[2], auto_pad="VALID", ceil_mode=1>(x)'
    check(body, {"x": f32([[[1, 2, 3, 4, 5]]])}, want=f32([[[2, 4]]]))


@pytest.mark.parametrize("dilation", [1, 2])
def test_an_overhang_is_not_padding(dilation):
    window = f"kernel_shape=[3], strides=[2], dilations=[{dilation}], ceil_mode=1"
    check(f"y = AveragePool<{window}, count_include_pad=1>(x)", {"x": normal(1, 1, 8)})


def test_half_precision_sums_do_not_overflow():
    x = np.full((1, 1, 4), 60000, np.float16)
    body = "y = AveragePool<kernel_shape=[4]>(x) z = GlobalAveragePool(x)"
    check(body, {"x": x}, outputs="y z", want=(x[..., :1], x[..., :1]))


def test_global_pools():
    body = "a = GlobalAveragePool(x) b = GlobalMaxPool(x) c = GlobalLpPool<p=3>(x)"
    check(body, {"x": normal(2, 3, 4, 2, 3)}, outputs="a b c")


def test_lp_pool_takes_a_fractional_power_in_opset_1():
    check("y = LpPool<kernel_shape=[2], p=0.5>(x)", {"x": f32([[[-4, 9]]])}, opset=1, want=f32([[[25]]]))


@pytest.mark.parametrize("pool", ["LpPool<kernel_shape=[2]>", "GlobalLpPool"])
def test_norm_of_zeros_has_a_gradient(pool):
    x = f32([[[0, 0], [3, -4]]])
    model = onnx2jax.load(build(f"y = {pool}(x)", {"x": x}))
    assert_close(jax.grad(lambda x: model(x).sum())(x), f32([[[0, 0], [0.6, -0.8]]]))


@pytest.mark.parametrize("shape", ["", ", s"])
def test_unpooling_puts_the_maxima_back(shape):
    window = "kernel_shape=[2,2], strides=[2,2]"
    body = f"p, i = MaxPool<{window}>(x) s = Shape(x) y = MaxUnpool<{window}>(p, i{shape})"
    check(body, {"x": normal(2, 3, 5 if shape else 4, 6)})
