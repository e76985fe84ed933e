"""Products, convolutions and pools on seeded random shapes."""

from dataclasses import replace

import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8
from onnx2jax.core.kernels.ops import ToPanels
from tests.kernels.harness import PROCESSORS, WIDTHS, agree, kinds, on_each, with_kernels
from tests.models import normal
from tests.rewrite.graphs import graph_of, tensor, weight

CASES = range(5)
COLUMNS = [1, 3, 8, 16, 17, 24, 40, 64, 70, 130]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def ending(rng, y):
    """Some of the steps that follow a product in real networks."""
    columns, bias = y.shape[-1], weight("b", y.shape[-1])
    return pick(
        rng,
        lambda: y,
        lambda: core.where(y + bias <= 0, 0, y + bias),
        lambda: core.clip(y * bias + tensor(*y.shape), 0, 6),
        lambda: y * core.sigmoid(y) * tensor(y.shape[0], *[1] * (y.rank - 2), columns),
        lambda: core.tanh(y / 8 + tensor(*y.shape[:-1], 1)) + tensor(*y.shape[:-1], columns + 3)[..., 2:-1],
    )()


def spoiled(rng, x):
    """Mostly ordinary data, and else data with a NaN in it."""
    array = rng.standard_normal(x.shape, np.float32)
    if rng.random() < 0.4:
        array.flat[rng.integers(array.size)] = np.nan
    return {x: array}


def window(rng, rank, most=4):
    """Taps, strides, dilations and pads, and an image that is large enough for them."""
    taps, strides, dilations = (rng.integers(1, n, rank).tolist() for n in (most + 1, 4, 3))
    pads = [tuple(rng.integers(0, pick(rng, 1, k + 1), 2).tolist()) for k in taps]
    sizes = [
        (k - 1) * step + 1 + pick(rng, 0, 1, 6, 40 // rank) for k, step in zip(taps, dilations, strict=True)
    ]
    return taps, strides, dilations, pads, sizes


@on_each(WIDTHS)
def test_matrix_products(processor, rng):
    for case in CASES:
        rows, depth, columns = pick(rng, 1, 2, 7, 13, 200), pick(rng, 1, 5, 32, 67, 1300), pick(rng, *COLUMNS)
        x = tensor(pick(rng, 1, 3), rows + 1, depth + 2)
        y = x[:, 1:, 2:] @ pick(
            rng, weight("w", depth, columns), core.transpose(weight("w", columns, depth), (1, 0))
        )
        agree(processor, ending(rng, y / depth**0.5), given=spoiled(rng, x), kind="Product", mapped=not case)


@on_each(WIDTHS)
@pytest.mark.parametrize("transposed", [False, True], ids=["plain", "transposed"])
def test_convolutions(processor, transposed, rng):
    for case in CASES:
        rank, groups, inputs, outputs = (
            pick(rng, 1, 2, 2, 3),
            pick(rng, 1, 1, 3),
            pick(rng, 2, 3, 12, 33),
            pick(rng, *COLUMNS),
        )
        taps, strides, dilations, pads, sizes = window(rng, rank, 5 - rank)
        x = tensor(pick(rng, 1, 2), groups * inputs, *(size + 2 * transposed for size in sizes))
        kernel = weight(
            "k", *taps, *((groups * inputs, outputs) if transposed else (inputs, groups * outputs))
        )
        pads = [(min(a, 1), min(b, 1) - 1) for a, b in pads] if transposed else pads
        y = core.conv(
            core.moveaxis(x, 1, -1), kernel, strides, dilations, pads, groups, transposed=transposed
        )
        given = {} if transposed else spoiled(rng, x)  # XLA's own form spreads a NaN over the gaps
        agree(processor, ending(rng, y / 8), given=given, kind="Product", mapped=not case)


@on_each(WIDTHS)
def test_a_long_sum_over_taps_goes_in_blocks(processor):
    y = core.conv(tensor(1, 6, 7, 400), weight("k", 3, 3, 400, 70) / 60, (1, 1), (1, 2), [(1, 1), (2, 2)])
    agree(processor, y, kind="Product")


@on_each(WIDTHS)
def test_a_large_join_is_convolved_in_parts(processor, rng):
    parts = [tensor(1, 96, 96, channels) for channels in (32, 57, 40)]
    taps, stride = pick(rng, 1, 3), pick(rng, 1, 2)
    y = core.conv(
        core.concat(parts, 3), weight("k", taps, taps, 129, 24) / 32, [stride] * 2, (1, 1), [(1, 0)] * 2
    )
    graph = agree(processor, ending(rng, y), given=spoiled(rng, parts[1]), tolerance=5e-5)
    assert not [node for node in graph.nodes if isinstance(node.op, core.Concat)]


@on_each(WIDTHS)
def test_winograd(processor, rng):
    for case in range(3):
        x, outputs = (
            tensor(pick(rng, 1, 2), *rng.integers(14, 40, 2).tolist(), pick(rng, 16, 19, 48)),
            pick(rng, *COLUMNS[3:]),
        )
        pads = [tuple(rng.integers(0, 3, 2).tolist()) for _ in range(2)]
        y = core.conv(x, weight("k", 3, 3, x.shape[-1], outputs) / 16, (1, 1), (1, 1), pads)
        agree(processor, ending(rng, y), given=spoiled(rng, x), tolerance=5e-5, mapped=not case)


@on_each(WIDTHS)
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20, -9999])
def test_a_fill_value_stays_in_its_windows(processor, value):
    x, image = tensor(1, 20, 20, 16), normal(1, 20, 20, 16)
    image[0, 9, 9, 3], image[0, :, 14:] = value, 0
    y = core.conv(x, weight("k", 3, 3, 16, 16), (1, 1), (1, 1), [(1, 1)] * 2)
    agree(processor, y, given={x: image}, kind="Winograd")


@on_each(WIDTHS)
def test_depthwise_convolutions_and_pools(processor, rng):
    for case in range(8):
        rank, channels, name = (
            pick(rng, 1, 2, 2),
            pick(rng, *COLUMNS[1:]),
            pick(rng, "conv", "conv", "max", "sum"),
        )
        taps, strides, dilations, pads, sizes = window(rng, rank, 7)
        x = tensor(pick(rng, 1, 2), *sizes, channels)
        if name == "conv":
            y = core.conv(x, weight("k", *taps, 1, channels), strides, dilations, pads, channels)
        else:
            edges = ((1, *each, 1) for each in (taps, strides, dilations))
            y = core.apply(core.ReduceWindow(name, *edges, ((0, 0), *pads, (0, 0))), x)
        agree(processor, ending(rng, y), given=spoiled(rng, x), kind="Depthwise", mapped=not case)


def stored(name, dtype, *shape):
    return core.apply(core.Weight(name, core.TensorType(dtype, shape)))


@on_each(PROCESSORS)
def test_8_bit_products_are_exact(processor, rng):
    for case in range(4):
        rows, depth, columns = pick(rng, 1, 7, 50), pick(rng, 1, 6, 64, 1301), pick(rng, *COLUMNS)
        left, right = pick(rng, UINT8, INT8), pick(rng, UINT8, INT8)
        x, w = tensor(rows, depth, dtype=left), stored("w", right, depth, columns)
        a = core.convert(x, INT32) - core.convert(tensor(dtype=left), INT32)
        b = (
            core.convert(w, INT32) - core.convert(stored("z", right, columns), INT32)
            if case % 2
            else core.convert(w, INT32)
        )
        extremes = {y: np.full(y.shape, np.iinfo(y.dtype).max).astype(y.dtype) for y in (x, w) if case == 2}
        agree(processor, a @ b, given=extremes, kind="Product", tolerance=0, mapped=not case)


def centred(x, zero):
    return core.convert(x, INT32) - core.convert(zero, INT32)


def requantized(y, dtype):
    return core.convert(core.unary("round", core.convert(y, FLOAT32) / 512), dtype)


@on_each(PROCESSORS)
@pytest.mark.parametrize("dtype", [UINT8, INT8], ids=str)
def test_an_8_bit_product_reads_what_the_one_before_it_wrote(processor, dtype):
    y = tensor(20, 24, dtype=dtype)
    for name in "uvw":
        y = requantized(
            centred(y, tensor(dtype=dtype)) @ core.convert(stored(name, INT8, 24, 24), INT32), dtype
        )
    assert kinds(agree(processor, y, tolerance=0)).count("Product") == 3


@on_each(PROCESSORS)
def test_8_bit_convolutions_and_pools_are_exact(processor, rng):
    for case in range(6):
        rank, groups, inputs = pick(rng, 1, 2, 2), pick(rng, 1, 1, 3), pick(rng, 1, 3, 10, 33, 64)
        taps, strides, dilations, pads, sizes = window(rng, rank, 3)
        left, right, outputs = pick(rng, UINT8, INT8), pick(rng, UINT8, INT8), groups * pick(rng, *COLUMNS)
        x = tensor(pick(rng, 1, 2), *sizes, groups * inputs, dtype=left)
        w = stored("w", right, *taps, inputs, outputs)
        kernel = centred(w, stored("z", right, outputs)) if case % 2 else core.convert(w, INT32)
        y = core.conv(centred(x, tensor(dtype=left)), kernel, strides, dilations, pads, groups)
        edges = ((1, *each, 1) for each in ([2] * rank, strides, dilations))
        pooled = core.apply(
            core.ReduceWindow("max", *edges, ((0, 0), *[(2, 1)] * rank, (0, 0))), requantized(y, left)
        )
        extremes = {v: np.full(v.shape, np.iinfo(v.dtype).max).astype(v.dtype) for v in (x, w) if case == 2}
        graph = agree(processor, y, pooled, given=extremes, tolerance=0, mapped=not case)
        assert not [node for node in graph.nodes if isinstance(node.op, core.Conv)]


@on_each(WIDTHS)
def test_long_depthwise_windows(processor, rng):
    for taps, dilation in ((33, 1), (37, 2), (64, 1), (5, 40)):
        channels, reach = pick(rng, *COLUMNS[1:]), (taps - 1) * dilation
        pads = [(pick(rng, 0, reach // 2, reach), pick(rng, 0, reach // 2))]
        x = tensor(pick(rng, 1, 2), reach + pick(rng, 1, 9, 300), channels)
        y = core.conv(x, weight("k", taps, 1, channels) / 8, [pick(rng, 1, 2)], [dilation], pads, channels)
        agree(processor, ending(rng, y), given=spoiled(rng, x), kind="Depthwise")


def eighths(rng, x):
    """Numbers whose short sums of products are exact, so that all forms round the same values."""
    return {x: (rng.integers(-24, 25, x.shape) / 8).astype(x.dtype)}


@on_each(WIDTHS)
def test_float16_is_rounded_where_a_product_takes_it(processor, rng):
    for case in range(4):
        depth, columns = pick(rng, 3, 12, 67), pick(rng, *COLUMNS)
        x, k = tensor(2, 5, 6, depth, dtype=FLOAT16), stored("k", FLOAT16, 2, 3, depth, columns)
        b, w = stored("b", FLOAT16, columns), stored("w", FLOAT16, columns, 5)
        hidden = core.conv(x, k, (1, 1), (1, 1), [(1, 0), (1, 1)]) * 33 + b
        own = stored("d", FLOAT16, 1, 2, 1, columns)
        given = eighths(rng, x) | eighths(rng, k) | eighths(rng, b) | eighths(rng, w) | eighths(rng, own)
        ys = core.rounded(hidden) @ w, core.conv(hidden, own, (1, 1), (1, 1), [(0, 0), (1, 1)], columns)
        ys = [core.convert(y, FLOAT32) for y in ys]
        graph = agree(processor, hidden, *ys, given=given, kind="Product", tolerance=1e-6, mapped=not case)
        assert {x.outputs[0].dtype for x in graph.nodes if isinstance(x.op, ToPanels)} == {FLOAT16}


@on_each(WIDTHS)
@pytest.mark.parametrize("dtype", [INT32, np.dtype(bool)], ids=str)
def test_a_cast_from_float16_that_a_kernel_reads_is_not_passed_over(processor, dtype):
    cast = core.convert(stored("h", FLOAT16, 4, 16), dtype)
    y = core.where(cast, x := tensor(4, 16), -x) if dtype.kind == "b" else cast + tensor(4, 16, dtype=INT32)
    agree(processor, y, kind="Rows", tolerance=0)


@on_each(WIDTHS)
def test_float16_conversions_keep_their_edge_cases(processor):
    edges = np.float32(
        [np.nan, np.inf, -np.inf, -0.0, 65504, 65519.9, 65520, 6e-8, 2.9e-8, 2049, 2051, -3.5, 1e9]
    )
    x, flags = tensor(3, len(edges)), tensor(3, len(edges), dtype=np.dtype(bool))
    half = core.rounded(core.convert(x + 0, FLOAT16))
    outputs = core.where(flags, half, 1.5), core.convert(half, INT32), core.convert(half, FLOAT32) * 2
    agree(processor, *outputs, given={x: np.tile(edges, (3, 1))}, kind="Rows", tolerance=0)


@on_each(WIDTHS)
def test_quantized_weights(processor, rng):
    for case in range(6):
        bits, block, columns, blocks = (
            pick(rng, 2, 4, 4, 8),
            pick(rng, 16, 32),
            pick(rng, *COLUMNS),
            pick(rng, 1, 5),
        )
        parts = {"scales": (pick(rng, 1, blocks), columns), "zeros": pick(rng, (1, 1), (blocks, columns))}
        parts |= {"offsets": (blocks, columns)} if case % 3 == 2 else {}
        op = core.PackedDot(blocks * block - pick(rng, 0, 3), bits, block, tuple(parts), None, False, 2**20)
        words = stored("words", INT32, blocks * block * bits // 32, columns)
        y = core.apply(
            op,
            tensor(pick(rng, 1, 2, 3, 5, 40), op.rows),
            words,
            *(stored(x, FLOAT32, *parts[x]) for x in parts),
        )
        given = {words: rng.integers(-(2**31), 2**31, words.shape, np.int32)}
        agree(processor, ending(rng, y / (8 * 2**bits)), given=given, kind="CodedProduct", mapped=not case)


@on_each(WIDTHS[:1])
def test_an_empty_product_is_left_to_xla(processor):
    for rows, depth in ((0, 8), (8, 0)):
        assert not kinds(agree(processor, tensor(rows, depth) @ weight("w", depth, 8)))


@on_each(WIDTHS[:1])
def test_the_steps_after_a_product_become_part_of_it(processor):
    x = tensor(40, 32)
    hidden = x @ weight("w", 32, 64) + weight("b", 64)
    y = (hidden * (1 + core.unary("erf", hidden * 0.7))) @ weight("v", 64, 32) + x
    graph = with_kernels(graph_of(y), replace(processor, cores=1))
    assert kinds(graph) == ["Product"] * 2
    assert not [node for node in graph.nodes if node.varies and isinstance(node.op, core.Elementwise)]
