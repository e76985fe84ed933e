import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, integers, normal

FULL = "(boxes, scores, most, iou, floor)"


def scene(images=2, classes=3, count=40):
    """Boxes with flipped corners and no area among them, and scores with ties."""
    boxes = integers(0, 9, images, count, 4, dtype=np.float32)
    return {"boxes": boxes, "scores": integers(-5, 5, images, classes, count, dtype=np.float32)}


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


def test_boxes_and_scores_must_pair_up():
    inputs = {"boxes": normal(1, 5, 4), "scores": normal(1, 2, 6)}
    with pytest.raises(onnx2jax.ShapeError, match="boxes"):
        onnx2jax.load(build("y = NonMaxSuppression(boxes, scores)", inputs, symbolic=False))
