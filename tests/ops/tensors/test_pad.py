import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, normal

MODES = ["constant", "edge", "reflect", "wrap"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("before", "after"), [(2, 1), (0, 3), (9, 7)])
def test_modes_match_numpy(mode, before, after):
    x = normal(2, 4)
    want = np.pad(x, [(0, 0), (before, after)], mode)
    check(f'y = Pad<mode="{mode}">(x, p, "", a)', {"x": x}, {"p": [before, after], "a": [-1]}, want=want)


@pytest.mark.parametrize("mode", MODES)
def test_negative_pads_crop_first(mode):
    x = normal(5, 6)
    want = np.pad(x[1:, :-2], [(0, 2), (3, 0)], mode)
    check(f'y = Pad<mode="{mode}">(x, p)', {"x": x}, {"p": [-1, 3, 2, -2]}, want=want)


def test_run_time_pads_leave_only_their_axes_open():
    inputs = {"x": normal(2, 3), "p": np.array([1, -1]), "v": f32(7)}
    model = check("y = Pad(x, p, v, a)", inputs, {"a": [1]}, symbolic=False)
    assert model.outputs[0].shape[0] == 2


def test_pads_computed_from_a_shape():
    check("s = Shape(x) p = Concat<axis=0>(s, s) y = Pad(x, p)", {"x": normal(2, 3)})


@pytest.mark.parametrize(("opset", "name"), [(1, "paddings"), (2, "pads")])
def test_pads_as_an_attribute(opset, name):
    check(f"y = Pad<{name}=[1,2], value=5.0>(x)", {"x": f32([1])}, opset=opset, want=f32([5, 1, 5, 5]))


@pytest.mark.parametrize(("item", "blank"), [(True, False), ("a", "")])
def test_default_value_of_other_types(item, blank):
    dtype = object if blank == "" else bool
    check("y = Pad(x, p)", {"x": np.array([item], dtype)}, {"p": [1, 0]}, want=np.array([blank, item], dtype))


def test_an_empty_axis_has_no_edge():
    with pytest.raises(onnx2jax.ShapeError, match="empty"):
        onnx2jax.load(build('y = Pad<mode="edge">(x, p)', {"x": f32([])}, {"p": [1, 0]}, symbolic=False))


def test_center_crop_pad_with_odd_differences():
    model = check("y = CenterCropPad<axes=[2,0]>(x, s)", {"x": normal(2, 3, 7)}, {"s": [4, 5]})
    assert str(model.outputs[0].shape) == "(5, x1, 4)"
