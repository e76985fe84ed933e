import pytest

from onnx2jax import core
from onnx2jax.rewrite.spelled_softmax import recognise_softmax
from tests.rewrite.graphs import checked, count, tensor


def spelled(x, log, peak_axis, sum_axis, keepdims=True):
    shifted = x - core.reduce_max(x, peak_axis, keepdims)
    powers = core.exp(shifted)
    total = core.reduce_sum(powers, sum_axis, keepdims)
    return shifted - core.log(total) if log else powers / total


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_it_is_recognised(log, axis):
    assert count(checked(recognise_softmax, spelled(tensor(3, 4), log, axis, axis)), core.Softmax) == 1


@pytest.mark.parametrize("arguments", [(0, 1), (1, 1, False)])
def test_a_lookalike_is_left(arguments):
    assert not count(checked(recognise_softmax, spelled(tensor(3, 3), False, *arguments)), core.Softmax)
