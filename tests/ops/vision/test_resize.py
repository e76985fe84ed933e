import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal, onnxruntime, reference
from tests.padded import check_padded

CROP = 'coordinate_transformation_mode="tf_crop_and_resize"'


@pytest.mark.parametrize(
    ("scale", "size"), [(2, "2*x0"), (1.5, "(3*x0)//2"), (0.6, "(3*x0)//5"), (1 / 3, "x0//3")]
)
def test_scaled_sizes_are_exact_expressions(scale, size):
    model = check('y = Resize(x, "", s)', {"x": normal(15)}, {"s": f32([scale])})
    assert str(model.outputs[0].shape[0]) == size


def test_sizes_round_in_float32():
    check('y = Resize(x, "", s)', {"x": normal(10, 1000)}, {"s": f32([0.7, 0.123456])})


def test_sizes_from_another_shape():
    model = check(
        's = Shape(z) y = Resize<mode="linear">(x, "", "", s)', {"x": normal(3, 4), "z": normal(5, 3)}
    )
    assert str(model.outputs[0].shape) == "(z0, z1)"


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_keeping_the_aspect_ratio(policy):
    body = f'y = Resize<axes=[2,1], keep_aspect_ratio_policy="{policy}">(x, "", "", s)'
    check(body, {"x": normal(2, 5, 8)}, {"s": [6, 7]})


def test_run_time_scales_keep_the_rank():
    model = check('y = Resize(x, "", s)', {"x": normal(3, 4), "s": f32([2, 0.5])})
    assert len(model.outputs[0].shape) == 2


def test_empty_inputs_stand_for_omitted_ones_in_opset_11():
    check("y = Resize(x, e, e, s)", {"x": normal(3, 4)}, {"e": f32([]), "s": [4, 7]}, opset=11)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("name", "opset", "scales"), [("Resize", 10, [0.6, 1.7]), ("Upsample", 9, [2, 1.7])])
def test_opsets_before_11(mode, name, opset, scales):
    check(f'y = {name}<mode="{mode}">(x, s)', {"x": normal(7, 5)}, {"s": f32(scales)}, opset=opset)


@pytest.mark.parametrize(
    ("opset", "attributes"),
    [
        (1, 'mode="bilinear", height_scale=1.0, width_scale=2.0'),
        (7, 'mode="linear", scales=[1.0,1.0,1.0,2.0]'),
    ],
)
def test_upsample_with_attributes(opset, attributes):
    check(
        f"y = Upsample<{attributes}>(x)", {"x": f32([[[[1, 3]]]])}, opset=opset, want=f32([[[[1, 2, 3, 3]]]])
    )


SAMPLINGS = ['nearest_mode="floor"', 'mode="linear"', 'mode="linear", antialias=1']


@pytest.mark.parametrize("transform", ["half_pixel", "half_pixel_symmetric", "asymmetric"])
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("scales", [[1.15, 1.1], [1.15, 2]], ids=["both", "one"])
def test_scales_that_keep_a_size(scales, sampling, transform):
    body = f'y = Resize<{sampling}, coordinate_transformation_mode="{transform}">(x, "", s)'
    check(body, {"x": normal(6, 6)}, {"s": f32(scales)})


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("name", "opset"), [("Resize", 10), ("Upsample", 9)])
def test_scales_that_keep_the_shape_before_opset_11(mode, name, opset):
    check(f'y = {name}<mode="{mode}">(x, s)', {"x": normal(6, 6)}, {"s": f32([1.1, 1.15])}, opset=opset)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_an_export_copies_at_just_the_sizes_that_are_kept(sampling):
    proto = build(f'y = Resize<{sampling}>(x, "", s)', {"x": normal(1, 1)}, {"s": f32([1.125, 1.25])})
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("h, w"), np.float32)
    exported = jax.export.export(jax.jit(onnx2jax.load(proto)))(spec)
    for x in (normal(6, 3), normal(6, 5), normal(9, 5)):
        assert_close(exported.call(x), *onnxruntime(proto, {"x": x}))


def test_cubic_resamples_what_keeps_its_size():
    check(
        'y = Resize<mode="cubic">(x, "", s)', {"x": normal(6, 6)}, {"s": f32([1.125, 1.125])}, want=reference
    )


def test_integers_round_and_saturate():
    x = np.uint8([0, 0, 255, 255])
    body = 'y = Resize<mode="cubic">(x, "", s)'
    check(body, {"x": x}, {"s": f32([2])}, want=np.uint8([0, 0, 0, 58, 197, 255, 255, 255]))


def test_a_run_time_region_works_under_jit_and_grad():
    inputs = {"x": f32([0, 10, 20, 30, 40]), "r": f32([0.25, 1.25])}
    body = f'y = Resize<mode="linear", {CROP}, extrapolation_value=-1.0>(x, r, "", s)'
    model = onnx2jax.load(build(body, inputs, {"s": [3]}))
    assert_close(jax.jit(model)(*inputs.values()), f32([10, 30, -1]))
    assert_close(jax.grad(lambda r: model(inputs["x"], r).sum())(inputs["r"]), f32([60, 20]))


def test_a_region_shrinks_the_size_that_scales_give():
    body = f'y = Resize<mode="linear", {CROP}>(x, r, s)'
    check(body, {"x": f32([0, 2, 4, 6])}, {"r": f32([0, 0.5]), "s": f32([2])}, want=f32([0, 1, 2, 3]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ('x, "", s, z', onnx2jax.InvalidModelError, "exactly one"),
        ('x, "", n', onnx2jax.ShapeError, "positive"),
        ('x, "", "", long', onnx2jax.ShapeError, "each of 1 axes"),
    ],
)
def test_bad_targets(arguments, error, message):
    constants = {"s": f32([2]), "z": [4], "n": f32([-1]), "long": [4, 4]}
    with pytest.raises(error, match=message):
        onnx2jax.load(build(f"y = Resize({arguments})", {"x": normal(2)}, constants))


def test_a_nan_stays_in_its_channel_under_a_traced_region():
    x, roi = normal(1, 2, 4, 4), f32([0, 0, 0, 0.25, 1, 1, 0.5, 1])
    x[0, 1] = np.nan
    text = 'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, "", n)'
    model = onnx2jax.load(build(text, {"x": x, "roi": roi}, {"n": [1, 2, 3, 3]}))
    assert np.isnan(model(x, roi)).sum((0, 2, 3)).tolist() == [0, 9]


@pytest.mark.parametrize("mode", ["linear", "nearest"])
def test_a_padded_axis_that_keeps_its_size_is_not_shifted(mode):
    options = f'mode="{mode}", coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="ceil"'
    x, constants = normal(4, 6), {"none": f32([]), "n": [4, 2]}
    model = build(f"y = Resize<{options}>(x, none, none, n)", {"x": x}, constants, opset=12)
    check_padded(model, {"x": x}, {"x": {0: 6}})
