import numpy as np
import pytest

from tests.models import check, f32, normal

NAMES = ["Softmax", "LogSoftmax", "Hardmax"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("opset", "attributes"), [(11, ""), (11, "<axis=0>"), (13, ""), (13, "<axis=-2>")])
def test_axes(name, opset, attributes):
    check(f"y = {name}{attributes}(x)", {"x": normal(2, 3, 4)}, opset=opset)


@pytest.mark.parametrize("name", NAMES)
def test_an_empty_axis(name):
    check(f"y = {name}(x)", {"x": normal(2, 0)}, want=np.zeros((2, 0)))


def test_log_softmax_of_distant_values():
    check("y = LogSoftmax(x)", {"x": f32([[1000, 0]])}, want=[[0, -1000]])


def test_log_softmax_resolves_a_probability_near_one():
    loaded = check("y = LogSoftmax(x)", {"x": f32([0, -30])})
    np.testing.assert_allclose(loaded(f32([0, -30]))[0], -np.exp(-30), rtol=1e-5)


def test_hardmax_takes_the_first_of_ties():
    check("y = Hardmax(x)", {"x": f32([1, 3, 3])}, want=[0, 1, 0])
