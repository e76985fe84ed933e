import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, normal, onnxruntime

pytestmark = pytest.mark.as_users


@pytest.mark.parametrize("optimize", [True, False])
def test_exponentials_of_huge_products_stay_finite(optimize):
    """The mean ends in a product, which XLA could fuse with the subtraction of the peak."""
    x = np.repeat(normal(6, 1, 13, 13) ** 2 * 1e10, 100, 1)
    body = """
        p = GlobalAveragePool(x) f = Flatten(p) a = Softmax(f) b = LogSoftmax(f) c = ReduceLogSumExp(f, axes)
        s = Softmax<axis=1>(f) d = MatMul(s, v)
    """
    constants = {"axes": [1], "v": np.ones((100, 2), np.float32)}
    wants = {"a": 0.01, "b": -np.log(100), "c": x[:, 0].mean((1, 2))[:, None], "d": 1.0}
    for name, want in wants.items():
        got = onnx2jax.load(build(body, {"x": x}, constants, outputs=name), optimize=optimize)(x)
        assert_close(got, np.broadcast_to(want, got.shape))


def test_dilated_max_pool_gives_ties_to_the_first():
    x = np.ones((1, 1, 3, 3), np.float32)
    model = onnx2jax.load(
        build("y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(x)", {"x": x}), optimize=False
    )
    assert_close(jax.grad(lambda x: model(x).sum())(x).ravel(), np.eye(9)[0])


def test_dilated_max_pool_without_rewrites():
    x = normal(2, 2, 7, 9)
    body = "y = MaxPool<kernel_shape=[3,2], dilations=[2,3], strides=[2,3], pads=[1,0,2,1], ceil_mode=1>(x)"
    proto = build(body, {"x": x})
    assert_close(onnx2jax.load(proto, optimize=False)(x), *onnxruntime(proto, {"x": x}))


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("length", [240, 1001])
@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMax(x, last)",
        "y = ReduceMin(x, last)",
        "y = GlobalMaxPool(x)",
        "p = MaxPool<kernel_shape=[40], strides=[40], ceil_mode=1>(x) y = ReduceSum(p, last)",
        "y = ReduceLogSumExp(x, last)",
        "y = Softmax(x)",
        "y = LogSoftmax(x)",
        "t = Transpose(x) s = Softmax<axis=0>(t) y = Transpose(s)",
        "c = Clip(x, low, high) y = ReduceMean(c, last)",
        "s = ReduceSum(x, last) a = Max(s, low) y = Min(high, a)",
        "t = Transpose<perm=[0,2,1]>(v) q = MatMul(x, t) s = MatMul(q, v) p = Softmax(s) y = MatMul(p, t)",
    ],
)
def test_a_maximum_keeps_a_nan_at_any_size(body, length, optimize):
    x, places = normal(1, 24, length), [0, 1, 17, length // 2, length - 2, length - 1]
    x[0, range(len(places)), places] = np.nan
    x[0, 10, 3] = -np.inf if "Max" in body and "Sum" not in body else 0
    constants = {"last": [-1], "low": f32(0), "high": f32(6), "v": normal(1, 2, length)}
    (y,) = np.isnan(onnx2jax.load(build(body, {"x": x}, constants), optimize=optimize)(x))
    assert y[: len(places)].all()
    assert not y[len(places) :].any()


@pytest.mark.parametrize("length", [240, 5000])
def test_the_first_nan_is_the_greatest_and_the_least(length):
    x = normal(2, length)
    x[:, [100, 200]] = np.nan
    body = "a = ArgMax<axis=1>(x) b = ArgMin<axis=1>(x) v, c = TopK(x, k) y = Concat<axis=1>(a, b, c)"
    assert_close(onnx2jax.load(build(body, {"x": x}, {"k": [1]}))(x), np.full((2, 3), 100))
