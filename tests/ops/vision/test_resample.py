import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.ops.vision.resample import ROUNDINGS
from tests.models import assert_close, build, check, f32, normal, onnxruntime

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]


@pytest.mark.parametrize("transform", [*TRANSFORMS, "tf_half_pixel_for_nn"])
def test_nearest(transform):
    body = "".join(
        f'{name} = Resize<coordinate_transformation_mode="{transform}", nearest_mode="{name}">(x, e, s)'
        for name in ROUNDINGS
    )
    opset = 11 if transform.startswith("tf") else 19
    check(
        body,
        {"x": normal(3, 2, 7, 6)},
        {"e": f32([]), "s": f32([2, 3, 0.6, 1.75])},
        outputs=" ".join(ROUNDINGS),
        opset=opset,
    )


@pytest.mark.parametrize(
    ("transform", "options"),
    [
        *((transform, "antialias=0") for transform in TRANSFORMS),
        ("align_corners", "antialias=1"),
        ("half_pixel", "antialias=1, exclude_outside=1"),
    ],
)
def test_filters(transform, options):
    body = "".join(
        f'{mode} = Resize<coordinate_transformation_mode="{transform}", mode="{mode}", {options}>(x, "", s)'
        for mode in ("linear", "cubic")
    )
    check(body, {"x": normal(1, 2, 11, 6)}, {"s": f32([1, 1, 0.4, 1.7])}, outputs="linear cubic")


def test_long_axes_round_like_short_ones():
    body = 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", "", s)'
    check(body, {"x": normal(1500)}, {"s": [3500]})


def test_whole_factors_need_no_gather():
    x = normal(1, 2, 3, 4)
    model = onnx2jax.load(build('y = Resize(x, "", s)', {"x": x}, {"s": f32([1, 1, 2, 3])}))
    assert "gather" not in model.lower(x).as_text()


@pytest.mark.parametrize("attributes", ['mode="nearest"', 'mode="cubic"', 'mode="linear", antialias=1'])
def test_export_with_a_symbolic_size(attributes):
    x = normal(2, 14)
    proto = build(f'y = Resize<{attributes}, axes=[1]>(x, "", "", s)', {"x": x}, {"s": [6]})
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), np.float32)
    exported = jax.export.export(jax.jit(onnx2jax.load(proto)))(spec)
    assert_close(exported.call(x), onnxruntime(proto, {"x": x})[0])
