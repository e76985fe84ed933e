import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, integers, normal


def test_constant_of_shape_is_symbolic():
    loaded = check("s = Shape(x) y = ConstantOfShape<value = int32[1] {7}>(s)", {"x": normal(2, 3)})
    assert loaded.outputs[0].shape == loaded.inputs[0].shape


@pytest.mark.parametrize("shape", [[], [0, 2]])
def test_constant_of_shape_defaults_to_float_zeros(shape):
    check("y = ConstantOfShape(s)", {"s": np.array(shape, np.int64)})


@pytest.mark.parametrize("as_inputs", [False, True])
@pytest.mark.parametrize(
    "numbers",
    [
        np.int64([1, 8, 3]),
        np.int32([7, -2, -3]),
        np.int16([5, 4, 2]),
        f32([0.5, -1, -0.25]),
        f32([0, 0.3, 0.1]),  # 4 elements, but 3 if counted in float32
    ],
    ids=str,
)
def test_range(numbers, as_inputs):
    operands = dict(zip("abc", numbers, strict=True))
    check("y = Range(a, b, c)", operands if as_inputs else {}, {} if as_inputs else operands)


@pytest.mark.parametrize(("code", "dtype"), [(7, np.int64), (1, np.float32)])
def test_range_to_a_symbolic_size(code, dtype):
    body = f"n = Size(x) limit = Cast<to={code}>(n) y = Range(start, limit, delta)"
    loaded = check(body, {"x": normal(7)}, {"start": dtype(0), "delta": dtype(2)})
    assert str(loaded.outputs[0].shape[0]) == "(x0 + 1)//2"


def test_range_from_a_run_time_start_stays_in_one_program():
    body = "n = Size(x) limit = Add(start, n) y = Range(start, limit, one)"
    loaded = check(body, {"x": normal(3), "start": np.int64(5)}, {"one": 1})
    np.testing.assert_array_equal(jax.jit(loaded)(normal(3), 2), [2, 3, 4])


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_range_refuses_a_delta_of_zero(dtype):
    operands = {"a": dtype(0), "b": dtype(3), "c": dtype(0)}
    with pytest.raises(onnx2jax.ShapeError, match=r"delta of 0|has no end"):
        onnx2jax.load(build("y = Range(a, b, c)", operands)).run(operands)


@pytest.mark.parametrize("attributes", ["k=-1", "k=9", "k=1, dtype=6"])
def test_eye_like(attributes):
    check(f"y = EyeLike<{attributes}>(x)", {"x": normal(3, 4)})


@pytest.mark.parametrize("upper", [0, 1])
def test_trilu_takes_a_traced_diagonal_and_hides_nans(upper):
    x = np.full((2, 3, 4), np.nan, np.float32)
    loaded = check(f"y = Trilu<upper={upper}>(x, k)", {"x": x, "k": np.int64(1)})
    np.testing.assert_array_equal(jax.jit(loaded)(x, -1), (np.triu if upper else np.tril)(x, -1))


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_one_hot_wraps_once(axis):
    constants = {"depth": f32([3.7]), "values": f32([-np.inf, 2])}
    check(f"y = OneHot<axis={axis}>(i, depth, values)", {"i": integers(-5, 5, 4, 6)}, constants)


def test_one_hot_9_ignores_negative_indices():
    constants = {"depth": 2, "values": [0, 1]}
    check("y = OneHot(i, depth, values)", {"i": f32([-1, 1.5])}, constants, opset=9, want=[[0, 0], [0, 1]])


def test_one_hot_deeper_than_the_index_type():
    constants = {"depth": 300, "values": f32([0, 1])}
    check("y = OneHot(i, depth, values)", {"i": np.int8([-1, 5])}, constants, want=np.eye(300)[[-1, 5]])


@pytest.mark.parametrize("call", ["(x)", "<upper=0>(x, k)"])
def test_the_trilu_of_com_microsoft(call):
    check(f"y = com.microsoft.Trilu{call}", {"x": normal(2, 3, 4), "k": np.array(-1)}, opset=12)
