import math

import pytest

from onnx2jax import core
from onnx2jax.rewrite.common.reciprocals import use_reciprocals
from onnx2jax.rewrite.common.recognise import recognise
from tests.rewrite.graphs import checked, tensor


def divisions(y):
    """How many divisions of a whole tensor are left."""
    nodes = checked([recognise, use_reciprocals], y).all_nodes()
    return sum(node.op == core.Binary("div") and node.outputs[0].size != 1 for node in nodes)


@pytest.mark.parametrize(("divisor", "left"), [(8, 0), (0.25, 0), (6, 1), (2.0**127, 1)])
def test_only_an_exact_reciprocal_replaces_a_plain_division(divisor, left):
    assert divisions(tensor(3, 4) / divisor) == left


@pytest.mark.parametrize(
    ("between", "left"),
    [
        (lambda scores: scores, 0),
        (lambda scores: core.where(core.is_nan(scores) | core.equal(scores, -math.inf), 0, scores), 0),
        (lambda scores: core.floor(scores) + scores, 1),
        (lambda scores: core.where(scores < 1, scores, 0), 1),
    ],
    ids=["plain", "guarded", "rounded", "compared"],
)
def test_the_scale_of_attention_is_a_product_unless_a_step_sees_it(between, left):
    q, k, v = tensor(2, 5, 3), tensor(2, 3, 6), tensor(2, 6, 3)
    assert divisions(core.softmax(between(q @ k / 3), -1) @ v) == left


def test_the_scale_of_gelu_is_a_product():
    x = tensor(3, 4)
    assert divisions(x * (core.unary("erf", x / math.sqrt(2)) + 1) * 0.5) == 0
