import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, integers, normal, reference


def near_ties(scale):
    ties = (f32(range(-120, 120)) + f32(0.5)) * f32(scale)
    return np.stack([ties, np.nextafter(ties, f32(1e9)), np.nextafter(ties, f32(-1e9))])


@pytest.mark.parametrize("scale", [0.5, 0.1, 0.0137, 7.0])
@pytest.mark.parametrize("constant", [True, False])
def test_ties_follow_a_true_division(scale, constant):
    x, parameters = near_ties(scale), {"s": f32(scale), "z": np.int8(3)}
    inputs, constants = ({"x": x}, parameters) if constant else ({"x": x, **parameters}, {})
    check("y = QuantizeLinear(x, s, z)", inputs, constants, want=np.int8(np.rint(x / f32(scale)) + 3))


def test_ties_per_axis():
    x, scales = np.stack([near_ties(0.1), near_ties(0.3)]), f32([0.1, 0.3])
    check("y = QuantizeLinear<axis=0>(x, s, z)", {"x": x}, {"s": scales, "z": np.int8([0, 1])})


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16])
def test_saturation(dtype):
    x = f32([-np.inf, -1e20, -300, 0, 300, 1e20, np.inf])
    check("y = QuantizeLinear(x, s, z)", {"x": x}, {"s": f32(0.5), "z": dtype(5)})


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_scale_gives_the_precision_from_opset_23(dtype):
    x, scale = (normal(500) * 4).astype(dtype), np.array(0.1, dtype)
    for opset, quotient in [(21, f32(x) / f32(scale)), (23, f32(x / scale))]:
        want = np.rint(quotient).astype(np.int16)
        check("y = QuantizeLinear<output_dtype=5>(x, s)", {"x": x}, {"s": scale}, opset=opset, want=want)


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("axis=1", ()),
        ("axis=7", (1,)),
        ("axis=-1", (5,)),
        ("axis=1, block_size=3", (2, 3, 5)),
        ("axis=-1, block_size=2", (2, 7, 3)),
        ("axis=0, block_size=1000000000", (1, 7, 5)),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, ml_dtypes.int4])
def test_granularities(attributes, shape, dtype):
    body = f"q = QuantizeLinear<{attributes}>(x, s, z) y = DequantizeLinear<{attributes}>(q, s, z)"
    constants = {"s": abs(normal(*shape)) + f32(0.1), "z": integers(0, 7, *shape, dtype=dtype)}
    model = check(body, {"x": normal(2, 7, 5) * 4}, constants)
    assert str(model.outputs[0].shape) == "(x0, x1, x2)"
    assert not model.params


def test_a_vector_is_quantized_per_tensor():
    check("y = QuantizeLinear(x, s)", {"x": normal(5), "s": f32([0.1])}, opset=13)


def test_float8():
    body = "q = QuantizeLinear<output_dtype=17>(x, s) y = DequantizeLinear(q, s)"
    check(body, {"x": f32([0, 0.3, -17, 1e5])}, {"s": f32(2)}, want=reference)


def test_int32_bias():
    check("y = DequantizeLinear(x, s)", {"x": np.int32([-(2**30), 7])}, {"s": f32(0.01)}, opset=10)


@pytest.mark.parametrize("x", [normal(3, 50), abs(normal(9)), -abs(normal(9)), f32([0, 0]), near_ties(0.1)])
def test_dynamic(x):
    check("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, outputs="y s z", tolerance=0)


def test_empty():
    x, want = f32([]), (np.uint8([]), f32(1), np.uint8(0))
    check("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, outputs="y s z", want=want)


def test_gradients_pass_through_rounding():
    body = "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Add(d, x)"
    model = onnx2jax.load(build(body, {"x": normal(3)}, {"s": f32(0.1)}))
    x = f32([-1, 0.33, 30])  # only the second lies in the range of uint8 codes
    np.testing.assert_allclose(jax.grad(lambda x: model(x).sum())(x), [1, 2, 1], rtol=1e-6)


@pytest.mark.parametrize(
    ("attributes", "constants", "message"),
    [
        ("axis=1", {"s": normal(3)}, r"the scale is float32\[3\], but must have shape \[4\]"),
        ("block_size=2", {"s": normal(2, 3)}, r"must have shape \[2, 2\]"),
        ("block_size=-1", {"s": normal(2, 2)}, "cannot be negative"),
        ("output_dtype=3", {"s": f32(1), "z": np.uint8(0)}, "output_dtype is int8"),
    ],
)
def test_errors(attributes, constants, message):
    body = f"y = QuantizeLinear<{attributes}>(x, {', '.join(constants)})"
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.load(build(body, {"x": normal(2, 4)}, constants, symbolic=False))
