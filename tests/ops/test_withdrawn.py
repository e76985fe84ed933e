import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, normal

IMAGE = normal(2, 3, 6, 7) + normal(2, 3, 1, 1)


@pytest.mark.parametrize(
    "node",
    [
        "Affine",
        "Affine<alpha=2.5, beta=-0.5>",
        "Scale",
        "Scale<scale=-1.5>",
        "ScaledTanh<alpha=1.7, beta=0.6>",
        "ParametricSoftplus<alpha=0.3, beta=-50.0>",
        "ThresholdedRelu",
        "ThresholdedRelu<alpha=0.2>",
        "ImageScaler<bias=[1.0, -2.0, 3.0]>",
        "ImageScaler<scale=0.25, bias=[1.0, -2.0, 3.0]>",
        "Crop<border=[1, 2, 3, 0]>",
        "Crop<border=[1, 2, 0, 1], scale=[4, 3]>",
        "MeanVarianceNormalization",
        "MeanVarianceNormalization<across_channels=1>",
        "MeanVarianceNormalization<normalize_variance=0>",
        "MeanVarianceNormalization<across_channels=1, normalize_variance=0>",
    ],
)
def test_against_onnxruntime(node):
    check(f"y = {node}(x)", {"x": IMAGE}, opset=8)


def test_an_image_scaler_without_a_bias():
    check("y = ImageScaler<scale=0.5>(x)", {"x": IMAGE}, opset=8, want=IMAGE / 2)


@pytest.mark.parametrize("axes", ["", ", axes"])
def test_dynamic_slice(axes):
    inputs = {"x": IMAGE, "starts": np.array([1, -2]), "ends": np.array([100, -1])}
    check(f"y = DynamicSlice(x, starts, ends{axes})", inputs, {"axes": np.array([3, 1])}, opset=9)


@pytest.mark.parametrize(
    ("node", "x", "message"),
    [
        ("Affine<alpha=0.5>", IMAGE.astype(np.int32), "int32"),
        ("ScaledTanh<alpha=2.0>", IMAGE, '"beta" is missing'),
        ("Scale<scale=[1.0, 2.0]>", IMAGE, '"scale" has the wrong type'),
        ("ImageScaler<bias=[1.0]>", IMAGE, "one for each channel"),
        ("ImageScaler<bias=[1.0, 2.0, 3.0]>", IMAGE[0], "rank 4"),
        ("Crop<border=[1, 1]>", IMAGE, "border has 2 elements"),
        ("Crop<border=[0, 0, -1, 0]>", IMAGE, "negative"),
        ("Crop<border=[4, 0, 4, 0]>", IMAGE, "cannot crop"),
        ("Crop<border=[0, 2, 0, 0], scale=[5, 5]>", IMAGE, "cannot crop"),
        ("MeanVarianceNormalization<axes=[1]>", IMAGE, 'unknown attribute "axes"'),
    ],
)
def test_refusals(node, x, message):
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.load(build(f"y = {node}(x)", {"x": x}, opset=8, symbolic=False))
