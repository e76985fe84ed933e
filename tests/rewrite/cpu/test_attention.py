import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from onnx2jax import core
from onnx2jax.rewrite.common.recognise import recognise
from onnx2jax.rewrite.cpu.attention import divide_late
from onnx2jax.rewrite.phases import plain_form
from tests.models import assert_close, build, normal
from tests.rewrite.graphs import checked, count, few_examples, tensor


@few_examples
@given(heads=st.lists(st.integers(2, 3), max_size=2), keys=st.integers(2, 8), width=st.integers(1, 8))
def test_dividing_late_equals_the_softmax(heads, keys, width):
    y = core.softmax((tensor(*heads, 3, 2) @ tensor(*heads, 2, keys)) * 3, -1) @ tensor(*heads, keys, width)
    assert count(checked([recognise, divide_late, plain_form], y), core.Softmax) == (keys <= width)


def test_a_softmax_that_makes_the_queries_is_left_alone():
    y = core.softmax((core.softmax(tensor(3, 4), -1) @ tensor(4, 8)) * 3, -1) @ tensor(8, 2)
    assert count(checked([recognise, divide_late, plain_form], y), core.Softmax) == 1


def test_a_wholly_masked_row_leaves_the_gradient_of_the_others_alone():
    keep = np.ones((5, 8), bool)
    keep[2] = False
    q, k, v = normal(5, 3), normal(3, 8), normal(8, 2)
    body = "s = MatMul(q, k) m = Where(keep, s, low) p = Softmax(m) y = MatMul(p, v)"
    model = onnx2jax.load(build(body, {"q": q, "k": k, "v": v, "keep": keep}, {"low": np.float32(-np.inf)}))
    rest = np.array([0, 1, 3, 4])
    got = jax.grad(lambda q, k, v: (model(q, k, v, keep)[rest] ** 2).sum(), (0, 1, 2))(q, k, v)
    want = jax.grad(lambda q, k, v: ((jax.nn.softmax(q[rest] @ k) @ v) ** 2).sum(), (0, 1, 2))(q, k, v)
    jax.tree.map(assert_close, got, want)
    assert np.isnan(model(q, k, v, keep)[2]).all()
