import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal, onnxruntime, reference
from tests.padded import cropped, poisoned


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("strides=[2], pads=[2,0], dilations=[2]", (2, 3, 9), (4, 3, 3)),
        ('strides=[2,3], auto_pad="SAME_LOWER"', (1, 2, 7, 8), (4, 2, 4, 2)),
        ('strides=[2,1], auto_pad="VALID", group=2', (2, 4, 6, 5), (4, 2, 3, 2)),
        ("group=2, pads=[1,0,1,0,1,1]", (1, 2, 3, 4, 5), (4, 1, 2, 2, 3)),
        ("kernel_shape=[3,3]", (0, 2, 5, 5), (4, 2, 3, 3)),
    ],
)
def test_conv(attributes, x, w):
    check(f"y = Conv<{attributes}>(x, w, b)", {"x": normal(*x)}, {"w": normal(*w), "b": normal(4)})


def test_conv_with_a_kernel_as_input():
    check("y = Conv<kernel_shape=[3]>(x, w)", {"x": normal(1, 2, 6), "w": normal(3, 2, 3)})


def test_sizes_are_exact_expressions():
    body = "h = Conv<strides=[2], pads=[1,1]>(x, w) y = ConvTranspose<strides=[3]>(x, w)"
    model = check(body, {"x": normal(1, 2, 7)}, {"w": normal(2, 2, 3)}, outputs="h y")
    assert [str(spec.shape[2]) for spec in model.outputs] == ["(x2 + 1)//2", "3*x2"]


@pytest.mark.parametrize(
    "attributes",
    [
        "strides=[2,3], pads=[1,0,2,1], output_padding=[1,2], group=2",
        'strides=[2,2], auto_pad="SAME_UPPER", dilations=[1,2]',
        'strides=[2,2], auto_pad="SAME_LOWER", output_padding=[1,0]',
        "strides=[2,2], output_shape=[8,11]",
        'strides=[2,2], output_shape=[8,9], auto_pad="SAME_UPPER"',
    ],
)
def test_conv_transpose(attributes):
    check(f"y = ConvTranspose<{attributes}>(x, w)", {"x": normal(2, 4, 4, 5)}, {"w": normal(4, 3, 3, 2)})


def test_same_conv_transpose_multiplies_the_size_even_with_a_short_kernel():
    body = 'y = ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, w)'
    check(body, {"x": f32([[[1, 2]]])}, {"w": f32([[[1]]])}, want=f32([[[1, 0, 0, 2, 0, 0]]]))


@pytest.mark.parametrize("length", [0, 1, 6])
def test_causal_conv_keeps_its_history(length):
    inputs = {"x": normal(2, 3, length), "s": normal(2, 3, 4)}
    body = 'y, t = CausalConvWithState<dilation=2, activation="silu">(x, w, "", s)'
    check(body, inputs, {"w": normal(3, 1, 3)}, outputs="y t", opset=29, want=reference)


@pytest.mark.parametrize(
    ("w", "b", "message"), [((4, 2, 3), 4, "3 channels"), ((4, 3, 3), 5, "bias"), ((4, 3), 4, "rank 3")]
)
def test_operands_that_do_not_fit(w, b, message):
    constants = {"w": normal(*w), "b": np.zeros(b, np.float32)}
    with pytest.raises(onnx2jax.ShapeError, match=message):
        onnx2jax.load(build("y = Conv(x, w, b)", {"x": normal(1, 3, 5)}, constants, symbolic=False))


def test_two_taps_with_a_stride_of_two_beside_a_long_kernel():
    text, weights = "y = ConvTranspose<strides=[2,2], pads=[0,1,0,1]>(x, w)", {"w": normal(1, 2, 5, 2)}
    model = build(text, {"x": (x := normal(1, 1, 2, 3))}, weights)
    assert_close(onnx2jax.load(model, optimize=False)(x), onnxruntime(model, {"x": x})[0])


def test_the_gradient_of_two_taps_with_a_stride_of_two():
    x, weights = normal(1, 2, 6, 4), {"w": normal(2, 2, 5, 2)}
    proto = build("y = Conv<strides=[2,2], pads=[0,1,0,1]>(x, w)", {"x": x}, weights)
    plain, fast = (onnx2jax.load(proto, optimize=flag) for flag in (False, True))
    assert_close(jax.jit(jax.grad(lambda x: plain(x).sum()))(x), jax.grad(lambda x: fast(x).sum())(x))


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
def test_a_padded_kernel_keeps_a_nan_in_its_windows(operator):
    x, w = f32([[[1, 2, 3, np.nan, 5, 6, 7]]]), normal(1, 1, 2)
    model = build(f"y = {operator}<kernel_shape=[2]>(x, w)", {"x": x, "w": w})
    padded = onnx2jax.load(model).padded(x, poisoned(w, {2: 4}))
    assert_close(cropped(padded), onnxruntime(model, {"x": x, "w": w})[0])
