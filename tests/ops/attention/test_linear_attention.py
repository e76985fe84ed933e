import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, normal, reference

GATED_DELTA = "y, state = LinearAttention<q_num_heads=4, kv_num_heads=2>(q, k, v, past, decay, beta)"


def operands(length=5, q_heads=4, v_heads=2, decays=1, betas=1):
    return {
        "q": normal(2, length, q_heads * 3),
        "k": normal(2, length, 2 * 3) / 2,
        "v": normal(2, length, v_heads * 4),
        "past": normal(2, v_heads, 3, 4),
        "decay": -abs(normal(2, length, v_heads * decays)),
        "beta": abs(normal(2, length, betas)) / 2,
    }


@pytest.mark.parametrize(("decays", "betas"), [(1, 1), (3, 2)])
def test_gate_shapes_with_symbolic_sizes(decays, betas):
    check(GATED_DELTA, operands(decays=decays, betas=betas), want=reference, outputs="y state", opset=27)


def test_more_value_heads_than_key_heads_with_every_state():
    attributes = "q_num_heads=2, kv_num_heads=2, v_num_heads=6"
    body = f"y, state, states = LinearAttention<{attributes}>(q, k, v, past, decay, beta)"
    check(body, operands(q_heads=2, v_heads=6, betas=6), want=reference, outputs="y state states", opset=29)


def test_no_tokens_leave_the_state_alone():
    inputs = operands(length=0)
    want = (np.zeros((2, 0, 16), np.float32), inputs["past"])
    check(GATED_DELTA, inputs, want=want, outputs="y state", opset=29)


def test_gradient_of_the_plain_rule_is_that_of_causal_products():
    inputs = {name: normal(1, 6, 4) for name in "qkv"}
    body = 'y, state = LinearAttention<q_num_heads=1, kv_num_heads=1, update_rule="linear">(q, k, v)'
    model = onnx2jax.load(build(body, inputs, opset=27))
    got = jax.grad(lambda x: (model(**x) ** 2).sum())(inputs)
    want = jax.grad(lambda x: ((jax.numpy.tril(x["q"] @ x["k"].mT) @ x["v"] / 2) ** 2).sum())(inputs)
    for name in inputs:
        np.testing.assert_allclose(got[name], want[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("rule", "message"), [("gated_delta", "needs beta"), ("linear", "takes no decay")])
def test_gates_must_match_the_rule(rule, message):
    body = (
        f'y, s = LinearAttention<q_num_heads=4, kv_num_heads=2, update_rule="{rule}">(q, k, v, past, decay)'
    )
    with pytest.raises(onnx2jax.InvalidModelError, match=message):
        onnx2jax.load(build(body, operands(), opset=27))
