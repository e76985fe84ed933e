import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.rewrite import rewrite
from onnx2jax.rewrite.conv_products import im2col, patches
from onnx2jax.rewrite.depthwise import depthwise
from onnx2jax.rewrite.strategies import applicable, choose, cpu_strategies, direct
from onnx2jax.rewrite.transform import apply_rule
from onnx2jax.rewrite.winograd import winograd
from tests.models import f32
from tests.rewrite.graphs import (
    assert_equivalent,
    checked,
    count,
    few_examples,
    graph_of,
    run,
    tensor,
    weight,
)


def sizes(draw, rank, low, high):
    return tuple(draw(st.integers(low, high)) for _ in range(rank))


def paddings(draw, rank, low=0):
    return tuple(sizes(draw, 2, low, 2) for _ in range(rank))


@st.composite
def convolutions(draw, strategy):
    rank = 2 if strategy is winograd else draw(st.integers(1, 3))
    window, strides, dilations = sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 2)
    if strategy is winograd:
        window, strides, dilations = (3, 3), (1, 1), (1, 1)
    if strategy is patches:
        window, dilations = tuple(draw(st.sampled_from([1, stride])) for stride in strides), (1,) * rank
    inputs, outputs = sizes(draw, 2, 1, 3)
    groups = inputs if strategy is depthwise else 1
    x = tensor(draw(st.integers(1, 2)), *sizes(draw, rank, 5, 9), inputs)
    kernel = weight("k", *window, inputs // groups, outputs * groups)
    return core.Conv(strides, dilations, paddings(draw, rank), groups), x, kernel


@pytest.mark.parametrize("strategy", [patches, im2col, depthwise, winograd])
@few_examples
@given(data=st.data())
def test_a_strategy_equals_the_convolution(strategy, data):
    op, x, kernel = data.draw(convolutions(strategy))
    assert strategy in applicable(op, x, kernel)
    plain = core.apply(op, x, kernel)
    rewritten = graph_of(strategy(op, x, kernel, plain.shape))
    assert not count(rewritten, core.Conv)
    assert_equivalent(graph_of(plain), rewritten)


@few_examples
@given(data=st.data(), rank=st.integers(1, 2))
def test_phases_equal_the_transposed_convolution(data, rank):
    draw = data.draw
    op = core.ConvTranspose(sizes(draw, rank, 1, 3), (1,) * rank, paddings(draw, rank, low=-2))
    y = core.apply(op, tensor(2, *sizes(draw, rank, 5, 7), 3), weight("k", *sizes(draw, rank, 1, 5), 3, 2))
    assert not count(checked(cpu_strategies, y), core.ConvTranspose)


@few_examples
@given(data=st.data(), name=st.sampled_from(["sum", "max"]))
def test_shifted_slices_equal_the_pool(data, name):
    draw = data.draw
    window, pads = sizes(draw, 2, 1, 4), paddings(draw, 2)
    assume(all(max(pair) < width for pair, width in zip(pads, window, strict=True)))
    y = core.reduce_window(name, tensor(7, 8), window, sizes(draw, 2, 1, 3), (1, 1), pads)
    assert not count(checked(cpu_strategies, y), core.ReduceWindow)


def test_a_max_pool_keeps_nan_wherever_it_is():
    graph = graph_of(core.reduce_window("max", tensor(6), [2], [2], [1], [(0, 0)]))
    (got,) = run(apply_rule(graph, cpu_strategies), f32([np.nan, 1, 1, np.nan, 1, 2]))
    np.testing.assert_array_equal(got, [np.nan, np.nan, 2])


@pytest.mark.parametrize(
    ("image", "kernel", "groups", "want"),
    [
        ((1, 56, 56, 64), (1, 1, 64, 256), 1, patches),
        ((1, 56, 56, 96), (3, 3, 1, 96), 96, depthwise),
        ((1, 28, 28, 128), (3, 3, 128, 128), 1, winograd),
        ((1, 7, 7, 512), (3, 3, 512, 512), 1, im2col),
        ((1, 128, 128, 32), (3, 3, 32, 32), 1, direct),
        ((core.symbol("n"), 28, 28, 128), (3, 3, 128, 128), 1, direct),
    ],
)
def test_the_choice_follows_the_shapes(image, kernel, groups, want):
    op, x, kernel = core.Conv((1, 1), (1, 1), ((1, 1), (1, 1)), groups), tensor(*image), weight("k", *kernel)
    assert choose(op, x, kernel, op.infer(x.type, kernel.type).shape) is want


def test_an_integer_convolution_stays_exact_where_winograd_would_be_chosen():
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-128, 128, shape, np.int8) for shape in [(1, 16, 16, 64), (3, 3, 64, 64)]]
    x, kernel = (core.convert(tensor(*a.shape, dtype=dtypes.INT8), dtypes.INT32) for a in arrays)
    graph = graph_of(core.conv(x, kernel, (1, 1), (1, 1), [(1, 1), (1, 1)]))
    np.testing.assert_array_equal(run(rewrite(graph, "cpu"), *arrays), run(graph, *arrays))


def test_an_accelerator_keeps_native_convolutions():
    graph = graph_of(core.conv(tensor(1, 8, 8, 4), weight("k", 3, 3, 1, 4), (1, 1), (1, 1), [(1, 1)] * 2, 4))
    assert (count(rewrite(graph, "accelerator"), core.Conv), count(rewrite(graph, "cpu"), core.Conv)) == (
        1,
        0,
    )
