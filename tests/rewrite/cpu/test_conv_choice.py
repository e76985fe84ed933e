import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.rewrite import rewrite
from onnx2jax.rewrite.cpu.conv_choice import (
    applicable,
    choose,
    choose_convolutions,
    direct,
    groups,
    planes,
    winograd,
)
from onnx2jax.rewrite.cpu.conv_depthwise import depthwise
from onnx2jax.rewrite.cpu.conv_products import im2col, patches
from onnx2jax.rewrite.cpu.conv_ranks import one_row
from onnx2jax.rewrite.target import CPU, GPU, TPU
from tests.models import f32, normal
from tests.rewrite.graphs import (
    assert_equivalent,
    checked,
    count,
    few_examples,
    graph_of,
    paddings,
    run,
    sizes,
    tensor,
    weight,
)

pytestmark = pytest.mark.usefixtures("fast_compilation")


@st.composite
def convolutions(draw, strategy):
    rank = {one_row: 1, planes: 3}.get(strategy) or draw(st.integers(1, 3))
    window, strides, dilations = sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 2)
    if strategy is winograd:
        window, strides, dilations = (
            (draw(st.integers(2, 5)), *window[1:]),
            (1, *strides[1:]),
            (1, *dilations[1:]),
        )
    if strategy is patches:
        window, dilations = tuple(draw(st.sampled_from([1, stride])) for stride in strides), (1,) * rank
    inputs, outputs = sizes(draw, 2, 1, 3)
    count = {depthwise: inputs, groups: draw(st.integers(2, 3))}.get(strategy, 1)
    x = tensor(
        draw(st.integers(1, 2)), *sizes(draw, rank, 5, 9), inputs * (count if strategy is groups else 1)
    )
    kernel = weight("k", *window, x.shape[-1] // count, outputs * count)
    return core.Conv(strides, dilations, paddings(draw, rank), count), x, kernel


@pytest.mark.parametrize("strategy", [patches, im2col, depthwise, winograd, one_row, planes, groups])
@few_examples
@given(data=st.data())
def test_a_strategy_equals_the_convolution(strategy, data):
    op, x, kernel = data.draw(convolutions(strategy))
    assert strategy in applicable(op, x, kernel)
    shape = op.infer(x.type, kernel.type).shape
    rewritten = graph_of(strategy(op, x, kernel, shape))
    assert not any(node.op == op for node in rewritten.nodes)
    # XLA kills the process on JAX's own gradient of some tiny strided and dilated 3-D convolutions.
    reference = im2col if strategy is planes else direct
    assert_equivalent(graph_of(reference(op, x, kernel, shape)), rewritten)


@pytest.mark.parametrize(
    ("inputs", "outputs", "group_count", "loops"), [(4, 4, 8, 2), (3, 2, 9, 3), (4, 1, 7, 7), (2, 2, 4, 4)]
)
def test_narrow_groups_are_merged(inputs, outputs, group_count, loops):
    x, kernel = tensor(1, 5, 4, inputs * group_count), weight("k", 3, 2, inputs, outputs * group_count)
    rewritten = checked(choose_convolutions, core.conv(x, kernel, (2, 1), (1, 1), [(1, 0)] * 2, group_count))
    assert [node.op.length for node in rewritten.nodes if isinstance(node.op, core.Scan)] == [loops]


def test_winograd_keeps_the_precision_of_float64():
    op, shapes = core.Conv((1, 1), (1, 1), ((0, 0), (0, 0))), [(1, 6, 6, 2), (3, 3, 2, 2)]
    x, kernel = (tensor(*shape, dtype=dtypes.FLOAT64) for shape in shapes)
    arrays = [normal(*shape).astype(np.float64) for shape in shapes]
    with jax.enable_x64(True):
        got, want = run(
            graph_of(*(form(op, x, kernel, (1, 4, 4, 2)) for form in (winograd, direct))), *arrays
        )
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-13)


def test_short_sequences_do_not_reach_into_each_other():
    op, x, kernel = core.Conv((1,), (2,), ((1, 0),)), tensor(2, 6, 1), tensor(2, 1, 1)
    rows = f32([[1, 2, 3, 4, 5, 6], [np.nan] * 6])[..., None]
    (got,) = run(graph_of(one_row(op, x, kernel, (2, 5, 1))), rows, f32([[[10]], [[1]]]))
    np.testing.assert_array_equal(got[0, :, 0], [2, 13, 24, 35, 46])


@few_examples
@given(data=st.data(), rank=st.integers(1, 2))
def test_phases_equal_the_transposed_convolution(data, rank):
    draw = data.draw
    op = core.ConvTranspose(sizes(draw, rank, 1, 3), (1,) * rank, paddings(draw, rank, low=-2))
    y = core.apply(op, tensor(2, *sizes(draw, rank, 5, 7), 3), weight("k", *sizes(draw, rank, 1, 5), 3, 2))
    assert not count(checked(choose_convolutions, y), core.ConvTranspose)


@pytest.mark.parametrize(
    ("image", "kernel", "group_count", "want"),
    [
        ((1, 56, 56, 64), (1, 1, 64, 256), 1, patches),
        ((1, 56, 56, 96), (3, 3, 1, 96), 96, depthwise),
        ((1, 28, 28, 128), (3, 3, 128, 128), 1, winograd),
        ((1, 7, 7, 512), (3, 3, 512, 512), 1, im2col),
        ((1, 128, 128, 3), (3, 3, 3, 32), 1, direct),
        ((1, 28, 28, 256), (3, 3, 8, 256), 32, groups),
        ((1, 3000, 80), (3, 80, 384), 1, one_row),
        ((1, 16, 16, 16, 2), (3, 3, 3, 2, 16), 1, planes),
        ((core.symbol("n"), 28, 28, 128), (3, 3, 128, 128), 1, direct),
    ],
)
def test_the_choice_follows_the_shapes(image, kernel, group_count, want):
    ones = (1,) * (len(image) - 2)
    op = core.Conv(ones, ones, ((1, 1),) * len(ones), group_count)
    x, kernel = tensor(*image), weight("k", *kernel)
    assert choose(op, x, kernel, op.infer(x.type, kernel.type).shape) is want


@pytest.mark.parametrize(
    ("image", "kernel"),
    [
        ((1, 16, 16, 64), (3, 3, 64, 64)),
        ((1, 16, 16, 64), (3, 3, 32, 64)),
        ((1, 3, 16, 16, 24), (3, 3, 3, 24, 24)),
    ],
    ids=["dense", "grouped", "3-D"],
)
def test_an_integer_convolution_stays_exact_where_winograd_would_be_chosen(image, kernel):
    rng, ones = np.random.default_rng(0), (1,) * (len(image) - 2)
    arrays = [rng.integers(-128, 128, shape, np.int8) for shape in (image, kernel)]
    x, w = (core.convert(tensor(*a.shape, dtype=dtypes.INT8), dtypes.INT32) for a in arrays)
    graph = graph_of(core.conv(x, w, ones, ones, [(1, 1)] * len(ones), image[-1] // kernel[-2]))
    np.testing.assert_array_equal(run(rewrite(graph, CPU), *arrays), run(graph, *arrays))


def test_an_accelerator_keeps_native_convolutions():
    graph = graph_of(core.conv(tensor(1, 8, 8, 4), weight("k", 3, 3, 1, 4), (1, 1), (1, 1), [(1, 1)] * 2, 4))
    assert [count(rewrite(graph, target), core.Conv) for target in (GPU, TPU, CPU)] == [1, 1, 0]
