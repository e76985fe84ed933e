import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal

# Tiny, medium, the whole image, partly outside, and far larger than the image.
BOXES = f32([[1.2, 2.1, 1.9, 3], [2, 1.3, 13, 9], [0, 0, 29, 19], [-9, 15, 7, 28], [-200, -150, 310, 170]])
INPUTS = {"x": normal(2, 3, 20, 30), "r": BOXES, "i": np.array([0, 1, 1, 0, 1])}


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("options", ["sampling_ratio=0", "sampling_ratio=2, spatial_scale=0.5"])
def test_roi_align(mode, options):
    body = f'y = RoiAlign<mode="{mode}", output_height=2, output_width=3, {options}>(x, r, i)'
    assert str(check(body, INPUTS).outputs[0].shape) == "(r0, x1, 2, 3)"


def test_roi_align_has_no_half_pixel_shift_in_opset_10():
    inputs = {"x": f32([[[[0, 1, 2, 3]]]]), "r": f32([[1, 0, 2, 0]]), "i": np.array([0])}
    check("y = RoiAlign(x, r, i)", inputs, opset=10, want=f32([[[[1.5]]]]))


def test_no_regions():
    check(
        "y = RoiAlign(x, r, i)", INPUTS | {"r": BOXES[:0], "i": INPUTS["i"][:0]}, want=np.zeros((0, 3, 1, 1))
    )


def test_adaptive_sampling_is_differentiable():
    model = onnx2jax.load(build("y = RoiAlign<output_width=2>(x, r, i)", INPUTS))

    def total(x):
        return model(x, BOXES, INPUTS["i"]).sum()

    x = abs(INPUTS["x"])
    assert_close((jax.grad(total)(x) * x).sum(), total(x))  # it is linear


def test_max_roi_pool():
    rois = np.concatenate([f32(INPUTS["i"])[:, None], BOXES], 1)
    check("y = MaxRoiPool<pooled_shape=[2,3], spatial_scale=1.5>(x, r)", {"x": INPUTS["x"], "r": rois})
