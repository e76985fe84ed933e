from hypothesis import given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.rewrite.common.fold_affine import fold_affine
from tests.rewrite.graphs import checked, few_examples, tensor, weight


def convolution(transposed=False):
    return core.conv(tensor(2, 6, 3), weight("k", 3, 3, 4), [2], [1], [(1, 0)], transposed=transposed)


def work_per_call(graph):
    return sum(isinstance(node.op, core.Binary) and node.varies for node in graph.nodes)


@few_examples
@given(
    steps=st.lists(
        st.tuples(st.sampled_from(["add", "mul"]), st.sampled_from([(), (4,)]), st.booleans()), max_size=4
    ),
    transposed=st.booleans(),
)
def test_scales_and_shifts_leave_at_most_one_addition(steps, transposed):
    y = convolution(transposed)
    for i, (name, shape, flipped) in enumerate(steps):
        operands = [y, weight(f"w{i}", *shape)]
        y = core.binary(name, *(operands[::-1] if flipped else operands))
    assert work_per_call(checked(fold_affine, y)) == any(name == "add" for name, _, _ in steps)


def test_a_scale_along_another_axis_or_from_an_input_stays():
    assert work_per_call(checked(fold_affine, convolution() * weight("s", 3, 1))) == 1
    assert work_per_call(checked(fold_affine, convolution() * tensor(4))) == 1


def test_a_convolution_with_another_user_is_not_repeated():
    y = convolution()
    rewritten = checked(fold_affine, y * weight("s", 4), core.tanh(y))
    assert sum(isinstance(node.op, core.Conv) for node in rewritten.nodes) == 1
