import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal, onnxruntime

FULL = "(boxes, scores, most, iou, floor)"


def scene(images=2, classes=3, count=40):
    """Boxes with flipped corners and no area among them, and scores with ties."""
    boxes = integers(0, 9, images, count, 4, dtype=np.float32)
    return {"boxes": boxes, "scores": integers(-5, 5, images, classes, count, dtype=np.float32)}


def crowd(spread, images=2, classes=3, count=1500):
    """More boxes than a shortlist holds, with corners within `spread`, and scores with many ties."""
    corners = integers(0, spread, images, count, 2, dtype=np.float32)
    boxes = np.concatenate([corners, corners + integers(8, 16, images, count, 2, dtype=np.float32)], 2)
    return {"boxes": boxes, "scores": integers(0, 50, images, classes, count, dtype=np.float32)}


def rules(most, floor, iou=0.5):
    return {"most": np.array([most]), "iou": f32([iou]), "floor": f32([floor])}


@pytest.mark.parametrize("centred", [0, 1])
@pytest.mark.parametrize("as_inputs", [False, True])
def test_images_and_classes(centred, as_inputs):
    limits = {"most": np.array([12]), "iou": f32([0.25]), "floor": f32([1])}
    body = f"y = NonMaxSuppression<center_point_box={centred}>{FULL}"
    loaded = check(body, scene() | limits if as_inputs else scene(), {} if as_inputs else limits)
    assert loaded.outputs[0].shape[1] == 3


@pytest.mark.parametrize("operands", ["", ", most", ', most, "", floor'])
def test_defaults(operands):
    constants = {"most": [2**63 - 1], "floor": f32([9])}
    check(f"y = NonMaxSuppression(boxes, scores{operands})", scene(), constants)


def test_without_a_threshold_every_score_competes():
    inputs = {"boxes": f32([[[0, 0, 1, 1], [2, 2, 3, 3]]]), "scores": f32([[[-np.inf, 0]]])}
    check("y = NonMaxSuppression(boxes, scores, most)", inputs, {"most": 5}, want=[[0, 0, 1], [0, 0, 0]])


def test_no_boxes():
    check("y = NonMaxSuppression(boxes, scores, most)", scene(count=0), {"most": 5}, want=np.zeros((0, 3)))


def test_many_boxes_need_no_matrix_of_overlaps():
    constants = {"most": [20], "iou": f32([0.5]), "floor": f32([0])}
    inputs = {"boxes": normal(1, 200_000, 4), "scores": normal(1, 2, 200_000)}
    check(f"y = NonMaxSuppression{FULL}", inputs, constants)


@pytest.mark.parametrize("most", [1, 40, 2**63 - 1])
def test_from_heavy_suppression_to_none(most):
    scenes = [crowd(spread, images=1) for spread in (2, 10, 60, 5000)]
    inputs = {name: np.concatenate([x[name] for x in scenes]) for name in scenes[0]}
    check(f"y = NonMaxSuppression{FULL}", inputs, rules(most, 4))


def test_rules_that_change_between_calls():
    inputs = crowd(60)
    model = build(f"y = NonMaxSuppression{FULL}", inputs | rules(0, 0))
    loaded = onnx2jax.load(model)
    for given in (rules(600, 0, 0.9), rules(2**31 - 1, 9, 0), rules(3, 48), rules(-1, 0), rules(9, 99)):
        assert_close(loaded.run(inputs | given)["y"], onnxruntime(model, inputs | given)[0])


def test_any_number_of_candidates_in_a_class():
    """The counts lie around the lengths of shortlists, and the first image has none at all."""
    counts = [0, 1, 31, 32, 33, 0, 63, 64, 65, 511, 512, 513, 1024, 0]
    inputs = crowd(300, images=3, classes=len(counts), count=4099)
    ranks = normal(*inputs["scores"].shape).argsort(2)
    ranks[2, :, 0], ranks[2, :, -1] = 4098, 0
    inputs["scores"][ranks >= np.array(counts)[:, None]] = -1
    inputs["scores"][0] = -1
    for most in (20, 2**63 - 1):
        check(f"y = NonMaxSuppression{FULL}", inputs, rules(most, -1))


def test_equal_scores_go_by_index_across_rounds():
    inputs = crowd(40)
    inputs["scores"] = np.copysign(0, normal(*inputs["scores"].shape))
    check("y = NonMaxSuppression(boxes, scores, most, iou)", inputs, rules(100, 0, 0.25))


def test_scores_and_boxes_that_are_not_finite():
    inputs = crowd(40, count=5000)
    inputs["scores"][:, 1] = np.nan
    inputs["scores"][:, 2] = 0
    inputs["scores"][:, 2, 1] = 9
    for name, start, value in [("scores", 0, np.nan), ("scores", 2, -np.inf), ("boxes", 0, np.nan)]:
        inputs[name].reshape(-1)[start::50] = value
    inputs["scores"][:, 0, 3::500] = np.inf
    check(f"y = NonMaxSuppression{FULL}", inputs, rules(300, 4))


def test_overlaps_on_the_threshold_round_as_in_onnxruntime():
    inputs = crowd(30)
    inputs["boxes"] *= np.float32(0.1)
    check(f"y = NonMaxSuppression{FULL}", inputs, rules(1500, 0))


def test_boxes_and_scores_must_pair_up():
    inputs = {"boxes": normal(1, 5, 4), "scores": normal(1, 2, 6)}
    with pytest.raises(onnx2jax.ShapeError, match="boxes"):
        onnx2jax.load(build("y = NonMaxSuppression(boxes, scores)", inputs, symbolic=False))
