import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import onnx2jax
from tests.models import assert_close, build, check, f32, normal

BODY = "y = com.microsoft.Inverse(x)"


def invertible(*shape):
    """Well conditioned, but with its large elements off the diagonal."""
    return np.roll(normal(*shape) / 4 + shape[-1] * np.eye(shape[-1], dtype=np.float32), 1, -2)


@pytest.mark.parametrize("shape", [(1, 1), (4, 4), (2, 3, 5, 5), (40, 40)])
def test_inverse(shape):
    check(BODY, {"x": invertible(*shape)})


@pytest.mark.parametrize("shape", [(0, 3, 3), (2, 0, 0)])
def test_no_elements(shape):
    check(BODY, {"x": normal(*shape)}, want=normal(*shape))


def test_each_matrix_has_its_own_pivots():
    check(BODY, {"x": f32([[[0, 2], [4, 0]], [[1e-20, 1], [1, 1]], [[2, 1], [0, 4]]])})


def test_float16():
    check(BODY, {"x": np.float16([[0, 2], [4, 1]])})


def test_a_singular_matrix_stands_out_and_spares_the_others():
    x = f32([[[1, 2], [2, 4]], [[2, 0], [0, 4]]])
    y = onnx2jax.load(build(BODY, {"x": x}))(x)
    assert not np.isfinite(y[0]).any()
    assert_close(y[1], np.linalg.inv(x[1]))


def test_gradients():
    with jax.enable_x64(True):
        x = invertible(2, 3, 3).astype(np.float64)
        check_grads(onnx2jax.load(build(BODY, {"x": x})), (x,), order=1)


@pytest.mark.parametrize("x", [normal(3), normal(2, 3), np.eye(2, dtype=np.int32)])
def test_only_square_matrices_of_floats(x):
    with pytest.raises(onnx2jax.ShapeError, match="an inverse"):
        onnx2jax.load(build(BODY, {"x": x}, symbolic=False))
