from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.lowering import Context, evaluate
from onnx2jax.rewrite.cpu.conv_choice import choose_convolutions, convolution_choice, forms_for
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.rules import Site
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

TARGET = replace(CPU, lanes=16, cores=2, keeps_barriers=True)
FORMS = forms_for(TARGET)
SPANS = {"row_tiles": 6, "small_tiles": 4, "large_tiles": 6}


@st.composite
def convolutions(draw, form):
    ranks = {"one_row": 1, "planes": 3, "joined_rows": 2, "small_tiles": 2, "large_tiles": 2}
    rank = ranks.get(form) or draw(
        st.integers(1, 2 if form in ("by_taps", "across_groups", "overlaps") else 3)
    )
    window, strides, dilations = sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 3), sizes(draw, rank, 1, 2)
    if form in SPANS:
        tiled = 1 if form == "row_tiles" else 2
        window = (*sizes(draw, tiled, 2, SPANS[form] - 1), *window[tiled:])
        strides, dilations = ((1,) * tiled + steps[tiled:] for steps in (strides, dilations))
    if form == "patches":
        window, dilations = tuple(draw(st.sampled_from([1, stride])) for stride in strides), (1,) * rank
    if form == "joined_rows":
        dilations = dilations[0], 1
    if form == "overlaps":
        strides = (1,) * rank
    inputs, outputs = sizes(draw, 2, 1, 3)
    is_grouped = "group" in form or form in ("by_taps", "side_by_side")
    count = draw(st.integers(1 + (form != "by_taps"), 3)) if is_grouped else 1
    count, inputs = (inputs, 1) if form == "depthwise" else (count, inputs)
    x = tensor(draw(st.integers(1, 2)), *sizes(draw, rank, 5, 9), inputs * count)
    kernel = weight("k", *window, inputs, outputs * count)
    return core.Conv(strides, dilations, paddings(draw, rank), count), x, kernel


@pytest.mark.parametrize("form", sorted(FORMS.keys() - {"direct"}))
@few_examples
@given(data=st.data())
def test_a_form_equals_the_convolution(form, data):
    op, x, kernel = data.draw(convolutions(form))
    shape = op.infer(x.type, kernel.type).shape
    rewritten = graph_of(FORMS[form](op, x, kernel, shape))
    # XLA kills the process on JAX's own gradient of some tiny strided and dilated 3-D convolutions.
    reference = FORMS["im2col" if form == "planes" else "direct"]
    assert_equivalent(graph_of(reference(op, x, kernel, shape)), rewritten)


@pytest.mark.parametrize(
    ("inputs", "outputs", "group_count", "loops"), [(4, 4, 8, 2), (3, 2, 9, 3), (4, 1, 7, 7), (2, 2, 4, 4)]
)
def test_narrow_groups_are_merged(inputs, outputs, group_count, loops):
    x, kernel = tensor(1, 5, 4, inputs * group_count), weight("k", 3, 2, inputs, outputs * group_count)
    y = core.conv(x, kernel, (2, 1), (1, 1), [(1, 0)] * 2, group_count)
    rewritten = checked(choose_convolutions, y, target=replace(TARGET, tuner=lambda choice: "groups"))
    assert [node.op.length for node in rewritten.nodes if isinstance(node.op, core.Scan)] == [loops]


@pytest.mark.parametrize(
    ("dilation", "pads", "products"),
    [(4, (4, 4), 9), (6, (6, 6), 3), (8, (1, 15), 1), (9, (8, 10), 1), (20, (10, 30), 0)],
)
def test_a_tap_that_sees_only_padding_is_left_out(dilation, pads, products):
    x, kernel = tensor(2, 5, 7, 3), weight("k", 3, 3, 3, 4)
    y = core.conv(x, kernel, (1, 1), (dilation,) * 2, [pads] * 2)
    rewritten = graph_of(FORMS["overlaps"](y.op, x, kernel, y.shape) + x[..., :1] * kernel[0, 0, 0])
    assert count(rewritten, core.Dot) == products
    assert_equivalent(graph_of(y + x[..., :1] * kernel[0, 0, 0]), rewritten)


def test_a_wide_dilation_does_not_pad_the_image():
    op = core.Conv((1, 1), (24, 24), ((24, 24),) * 2)
    assert (
        convolution_choice(TARGET, op, tensor(1, 33, 33, 320), tensor(3, 3, 320, 256)).cheapest == "overlaps"
    )


@pytest.mark.parametrize("form", SPANS)
def test_winograd_keeps_the_precision_of_float64(form):
    op, shapes = core.Conv((1, 1), (1, 1), ((0, 0), (0, 0))), [(1, 6, 6, 2), (3, 3, 2, 2)]
    x, kernel = (tensor(*shape, dtype=dtypes.FLOAT64) for shape in shapes)
    arrays = [normal(*shape).astype(np.float64) for shape in shapes]
    with jax.enable_x64(True):
        got, want = run(
            graph_of(*(FORMS[x_](op, x, kernel, (1, 4, 4, 2)) for x_ in (form, "direct"))), *arrays
        )
    np.testing.assert_allclose(got, want, rtol=0, atol=1e-12)


def test_short_sequences_do_not_reach_into_each_other():
    op, x, kernel = core.Conv((1,), (2,), ((1, 0),)), tensor(2, 6, 1), tensor(2, 1, 1)
    rows = f32([[1, 2, 3, 4, 5, 6], [np.nan] * 6])[..., None]
    (got,) = run(graph_of(FORMS["one_row"](op, x, kernel, (2, 5, 1))), rows, f32([[[10]], [[1]]]))
    np.testing.assert_array_equal(got[0, :, 0], [2, 13, 24, 35, 46])


@few_examples
@given(data=st.data(), rank=st.integers(1, 2))
def test_phases_equal_the_transposed_convolution(data, rank):
    draw = data.draw
    op = core.ConvTranspose(sizes(draw, rank, 1, 3), (1,) * rank, paddings(draw, rank, low=-2))
    y = core.apply(op, tensor(2, *sizes(draw, rank, 5, 7), 3), weight("k", *sizes(draw, rank, 1, 5), 3, 2))
    assert not count(checked(choose_convolutions, y), core.ConvTranspose)


def choice_for(image, kernel, target=TARGET, dtype=dtypes.FLOAT32):
    ones = (1,) * (len(image) - 2)
    op = core.Conv(ones, ones, ((1, 1),) * len(ones), image[-1] // kernel[-2])
    return convolution_choice(target, op, tensor(*image, dtype=dtype), tensor(*kernel, dtype=dtype))


@pytest.mark.parametrize(
    ("image", "kernel", "want"),
    [
        ((1, 56, 56, 64), (1, 1, 64, 256), "patches"),
        ((1, 56, 56, 96), (3, 3, 1, 96), "depthwise"),
        ((1, 28, 28, 128), (3, 3, 128, 128), "large_tiles"),
        ((1, 256, 256, 64), (3, 3, 64, 64), "row_tiles"),
        ((1, 2, 2, 512), (3, 3, 512, 512), "im2col"),
        ((1, 128, 128, 3), (3, 3, 3, 32), "joined_rows"),
        ((1, 56, 56, 128), (3, 3, 4, 128), "across_groups"),
        ((1, 7, 7, 912), (3, 3, 24, 912), "by_taps"),
        ((8, 56, 56, 256), (3, 3, 32, 256), "groups"),
        ((1, 28, 28, 224), (3, 3, 112, 224), "side_by_side"),
        ((1, 12288, 64), (7, 64, 64), "one_row"),
        ((1, 16, 16, 16, 2), (3, 3, 3, 2, 16), "planes"),
        ((core.symbol("n"), 28, 28, 128), (3, 3, 128, 128), "direct"),
    ],
)
def test_the_choice_follows_the_shapes(image, kernel, want):
    assert choice_for(image, kernel).cheapest == want


def test_forms_that_would_be_slow_or_round_twice_are_ruled_out():
    image, kernel = (1, 28, 28, 64), (3, 3, 64, 64)
    assert "large_tiles" not in choice_for(image, kernel, replace(TARGET, keeps_barriers=False)).forms
    assert choice_for(image, kernel, dtype=dtypes.FLOAT16).forms.keys() == {"direct", "im2col"}


def spoiled(x):
    """Copies of a batch, with a NaN, an infinity or a fill value in one element or in most of an image."""
    for value in (np.nan, np.inf, 1e20, -9999):
        for place in [(0, 2, 3, 0), (0, slice(2, None))]:
            for copy in (x.copy(), np.zeros_like(x)):
                copy[place] = value
                yield copy


def assert_stays_in_its_windows(graph, x, kernel):
    """Every output of the graph must equal the first, wherever that one does not read a spoiled element."""
    compute = jax.jit(lambda *xs: evaluate(graph, Context(), xs))
    for copy in spoiled(x):
        is_clean = np.isfinite(compute(np.where(abs(copy) < 100, copy, np.nan), kernel)[0])
        want, *others = map(np.asarray, compute(copy, kernel))
        assert is_clean[0].any()
        for got in others:
            np.testing.assert_allclose(got[is_clean], want[is_clean], rtol=0, atol=1e-4)
            np.testing.assert_array_equal(np.isfinite(got), np.isfinite(want))


@pytest.mark.parametrize(
    ("channels", "kernel"), [(4, (3, 3, 4, 32)), (4, (3, 3, 2, 4)), (24, (3, 3, 24, 24)), (32, (3, 3, 4, 32))]
)
def test_a_nan_or_a_fill_value_stays_in_its_windows_in_every_form(channels, kernel):
    choice = choice_for((2, 7, 6, channels), kernel)
    results = (form(choice.x, choice.weight) for form in choice.forms.values())
    graph = graph_of(core.apply(choice.op, choice.x, choice.weight), *results)
    assert_stays_in_its_windows(graph, normal(*choice.x.shape), normal(*kernel) / 8)


@pytest.mark.parametrize(("window", "strides"), [((3, 3), (2, 2)), ((1, 5), (2, 3)), ((4, 2), (2, 3))])
def test_a_nan_stays_in_its_windows_in_a_transposed_convolution(window, strides):
    x, kernel = tensor(1, 5, 6, 2), tensor(*window, 2, 3)
    y = core.conv(x, kernel, strides, (1, 1), [(0, 1), (1, -1)], transposed=True)
    graph = graph_of(y, choose_convolutions(y.node, Site(TARGET)))
    assert_stays_in_its_windows(graph, normal(*x.shape), normal(*kernel.shape))


@pytest.mark.parametrize("form", SPANS)
def test_winograd_runs_on_ordinary_data_and_is_guarded_under_vmap(form):
    choice = choice_for((1, 7, 6, 24), (3, 3, 24, 24))
    graph = graph_of(*(choice.forms[name](choice.x, choice.weight) for name in (form, "direct")))
    images, kernel = np.maximum(normal(2, 1, 7, 6, 24), 0), normal(3, 3, 24, 24) / 16
    mapped = jax.jit(jax.vmap(lambda x: evaluate(graph, Context(), [x, kernel])))
    assert "stablehlo.case" in mapped.lower(images).as_text()
    assert not np.array_equal(*mapped(images))  # Winograd's method rounds differently
    images[1, 0, 3, 3, 0] = np.nan
    np.testing.assert_allclose(*mapped(images), rtol=0, atol=1e-5)


@pytest.mark.parametrize("step", ["before", "after"])
def test_sums_of_whole_floats_stay_exact_next_to_a_step(step):
    x, kernel = tensor(1, 16, 16, 64), tensor(3, 3, 64, 64)
    y = core.conv(core.unary("sign", x) if step == "before" else x, kernel, (1, 1), (1, 1), [(1, 1)] * 2)
    graph = graph_of(core.floor(y / 3) if step == "after" else y)
    arrays = [np.sign(normal(*operand.shape)) for operand in (x, kernel)]
    np.testing.assert_array_equal(run(rewrite(graph, CPU), *arrays), run(graph, *arrays))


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
