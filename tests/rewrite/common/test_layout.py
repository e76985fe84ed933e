from hypothesis import given, settings
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.rewrite.common.layout import sink_transposes
from onnx2jax.rewrite.common.simplify import simplify
from onnx2jax.rewrite.phases import normalized
from onnx2jax.rewrite.target import CPU
from tests.rewrite.graphs import assert_equivalent, checked, count, few_examples, graph_of, tensor, weight


def regrouped(draw, x):
    """Another shape with as many elements: the same factors, grouped anew, with some 1s."""
    shape = [1]
    for factor in [f for size in x.shape for f in ([2, size // 2] if size % 2 == 0 else [size])]:
        shape[-1:] = (
            draw(st.sampled_from([[shape[-1] * factor], [shape[-1], factor]]))
            if len(shape) < 5
            else [shape[-1] * factor]
        )
    return core.reshape(x, shape)


STEPS = [
    lambda draw, x, axis: core.transpose(x, draw(st.permutations(range(x.rank)))),
    lambda draw, x, axis: regrouped(draw, x),
    lambda draw, x, axis: x * core.along(tensor(x.shape[axis]), axis, x.rank),
    lambda draw, x, axis: x + tensor(*x.shape),
    lambda draw, x, axis: x - core.reduce_sum(x, axis, keepdims=True) / 3,
    lambda draw, x, axis: core.unsqueeze(core.reduce_sum(x, axis), 0),
    lambda draw, x, axis: core.concat([x, core.tanh(x)], axis),
    lambda draw, x, axis: core.pad_axis(x, axis, 1, 0),
    lambda draw, x, axis: core.narrow(x, axis, 0, (x.shape[axis] + 1) // 2, 2),
    lambda draw, x, axis: core.reverse(x, axis),
    lambda draw, x, axis: x * core.softmax(x, axis),
    lambda draw, x, axis: core.cumulative("sum", x, axis),
    lambda draw, x, axis: core.take(x, core.constant([-1, 0, 0]), axis),
    lambda draw, x, axis: x * core.one_hot(core.argmax(x, axis), x.shape[axis], axis, x.dtype),
]


@settings(few_examples, max_examples=30)
@given(data=st.data())
def test_random_chains_keep_values_and_gradients(data):
    x = core.transpose(tensor(2, 3, 4, 6), data.draw(st.permutations(range(4))))
    for step in data.draw(st.lists(st.sampled_from(STEPS), min_size=2, max_size=6)):
        x = step(data.draw, x, data.draw(st.integers(0, x.rank - 1)))
    original = graph_of(x)
    assert_equivalent(original, normalized(original, CPU))


def channels_first_conv(x, name):
    kernel = weight(name, 3, 3, x.shape[1], 4)
    return core.moveaxis(core.conv(core.moveaxis(x, 1, -1), kernel, (1, 1), (1, 1), [(1, 1)] * 2), -1, 1)


def test_a_network_is_transposed_only_at_its_ends():
    a = core.tanh(channels_first_conv(tensor(2, 3, 6, 6), "a") + core.along(weight("bias", 4), 1, 4))
    gate = core.sigmoid(core.reduce_mean(a, (2, 3), keepdims=True))
    pooled = core.reduce_window("max", a * gate, (1, 1, 2, 2), (1, 1, 2, 2), (1,) * 4, [(0, 0)] * 4)
    doubled = core.broadcast_to(core.reshape(pooled, (2, 4, 3, 1, 3, 1)), (2, 4, 3, 2, 3, 2))
    y = channels_first_conv(core.concat([a, core.reshape(doubled, a.shape)], 1), "b") + a
    rewritten = checked(sink_transposes, y)
    assert sum(isinstance(n.op, core.Transpose) and n.outputs[0].size > 8 for n in rewritten.nodes) == 2


def test_equal_expressions_are_computed_once():
    x = tensor(2, 6)
    y = core.exp(core.reshape(core.reshape(x, (3, 4)), (12,))) * core.exp(core.flatten(x))
    rewritten = checked(simplify, y)
    assert (count(rewritten, core.Unary), count(rewritten, core.Reshape)) == (1, 1)


def test_rewrites_reach_into_a_loop_and_hoist_what_does_not_change():
    kernel = weight("k", 4, 3)
    (y,) = core.scan(
        lambda h: [core.tanh(h @ core.transpose(kernel, (1, 0)) @ kernel)], [tensor(2, 3)], [], 3
    )
    rewritten = checked(sink_transposes, y)
    assert count(rewritten, core.Transpose) == 1
    assert not count(rewritten.outputs[0].op.body, core.Transpose)
