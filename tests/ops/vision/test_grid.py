import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal, reference


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [0, 1])
def test_grid_sample_far_outside_the_image(padding, align):
    body = "".join(
        f'{mode} = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={align}>(x, g)'
        for mode in ("bilinear", "nearest", "bicubic")
    )
    inputs = {"x": normal(2, 3, 4, 5), "g": 2 * normal(2, 5, 6, 2)}
    check(body, inputs, outputs="bilinear nearest bicubic", opset=16)


def test_an_infinite_coordinate_is_outside():
    inputs = {"x": f32([[[1, 2]]]), "g": f32([[[np.inf], [-np.inf], [0]]])}
    check("y = GridSample(x, g)", inputs, want=f32([[[0, 0, 1.5]]]))


def test_gradient_with_respect_to_the_grid():
    x, grid = f32([[[1, 2, 6]]]), f32([[[-0.5], [0], [0.5], [9]]])
    model = onnx2jax.load(build("y = GridSample<align_corners=1>(x, g)", {"x": x, "g": grid}))
    assert_close(jax.grad(lambda grid: model(x, grid).sum())(grid), f32([[[1], [4], [4], [0]]]))


@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid_of_a_symbolic_shape(align):
    body = f"s = Shape(x) y = AffineGrid<align_corners={align}>(t, s)"
    model = check(body, {"x": normal(2, 1, 3, 4), "t": normal(2, 2, 3)})
    assert str(model.outputs[0].shape[1:]) == "(x2, x3, 2)"


def test_deform_conv_with_groups_and_a_mask():
    inputs = {"x": normal(2, 4, 5, 6), "o": 2 * normal(2, 24, 2, 5), "m": normal(2, 12, 2, 5)}
    window = "strides=[2,1], pads=[1,0,0,1], dilations=[1,2]"
    body = f"y = DeformConv<group=2, offset_group=2, {window}>(x, w, o, b, m)"
    check(body, inputs, {"w": normal(6, 2, 3, 2), "b": normal(6)}, want=reference)


def test_deform_conv_without_offsets_is_conv_in_three_dimensions():
    inputs, constants = {"x": normal(1, 2, 3, 4, 3)}, {"w": normal(3, 2, 2, 2, 1)}
    (want,) = reference(build("y = Conv(x, w)", inputs, constants), inputs)
    offsets = np.zeros((1, 12, 2, 3, 3), np.float32)
    check("y = DeformConv(x, w, o)", inputs | {"o": offsets}, constants, want=want)


@pytest.mark.parametrize(
    "attributes",
    ['mode="bilinear"', 'mode="nearest", padding_mode="border"', 'mode="bicubic", align_corners=1'],
)
def test_the_grid_sample_of_com_microsoft(attributes):
    inputs = {"x": normal(2, 3, 4, 5), "grid": normal(2, 3, 2, 2)}
    check(f"y = com.microsoft.GridSample<{attributes}>(x, grid)", inputs, opset=12)
