"""Formulas, normalisations, attention and recurrences on seeded random shapes."""

import math

import jax
import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core.dtypes import BOOL, FLOAT16, FLOAT32, INT8, INT32, UINT8
from onnx2jax.core.kernels.ops import Attend
from onnx2jax.lowering import Context, evaluate
from tests.kernels.harness import WIDTHS, agree, kinds, on_each, with_kernels
from tests.kernels.test_products import pick, spoiled
from tests.rewrite.graphs import graph_of, tensor, weight

EDGES = [0, -0.0, 0.5, -0.5, 1.5, 2.5, 255.5, 88.7, 89, -87, 3e9, -3e9, 3e38, -3e38, np.inf, -np.inf, np.nan]
SWEEP = np.float32(
    [*np.geomspace(1e-30, 1e30, 2000), *np.linspace(-90, 90, 3001), *np.linspace(-5, 5, 3001), *EDGES]
)
EXACT = {
    "exp": np.exp, "expm1": np.expm1, "log": np.log, "tanh": np.tanh, "erf": np.vectorize(math.erf),
    "logistic": lambda x: 1 / (1 + np.exp(-x)), "rsqrt": lambda x: 1 / np.sqrt(x), "sqrt": np.sqrt,
    "floor": np.floor, "ceil": np.ceil, "round": np.rint, "abs": np.abs,
    "logaddexp": lambda x: np.logaddexp(x, 0),
}  # fmt: skip


@on_each(WIDTHS)
def test_functions_are_within_a_few_units_in_the_last_place(processor):
    x = tensor(len(SWEEP))
    graph = graph_of(*(core.binary(f, x, 0) if f == "logaddexp" else core.unary(f, x) for f in EXACT))
    fast = with_kernels(graph, processor)
    assert kinds(fast) == ["Rows"] * len(EXACT)
    for name, got in zip(EXACT, jax.jit(lambda x: evaluate(fast, Context(), [x]))(SWEEP), strict=True):
        with np.errstate(all="ignore"):
            want = np.float32(EXACT[name](np.float64(SWEEP)))
        np.testing.assert_allclose(got, want, rtol=5e-7, atol=3e-38, err_msg=name)


@on_each(WIDTHS)
def test_casts_comparisons_and_extremes(processor):
    pairs = np.float32(np.meshgrid(EDGES, EDGES)).reshape(2, -1)
    a, b, n = tensor(pairs.shape[1]), tensor(pairs.shape[1]), tensor(pairs.shape[1], dtype=INT32)
    outputs = [
        core.convert(x, dtype) for dtype in (INT32, UINT8, INT8, BOOL, FLOAT32) for x in (a + 0.25, n * 3)
    ]
    outputs += [
        core.maximum(a, b),
        core.minimum(a, b),
        core.clip(a, -1, 1),
        (a < b) ^ ~core.equal(a, b) | (a <= 1),
    ]
    agree(processor, *outputs, given={a: pairs[0], b: pairs[1]}, kind="Rows", tolerance=0)


@on_each(WIDTHS)
def test_a_quotient_is_correctly_rounded(processor):
    x = tensor(128)
    agree(
        processor,
        core.unary("floor", x * 41 / 41),
        given={x: np.arange(128, dtype=np.float32)},
        kind="Rows",
        tolerance=0,
    )


def normalized(x, axes):
    centred = x - core.reduce_mean(x, axes, keepdims=True)
    return centred / core.sqrt(core.reduce_mean(centred * centred, axes, keepdims=True) + 1e-5)


@on_each(WIDTHS)
def test_reductions_of_rows(processor, rng):
    for case, function in enumerate(
        [
            lambda x: normalized(x + tensor(*x.shape), -1) * weight("g", x.shape[-1]),
            lambda x: normalized(x, (1, 2)),
            lambda x: core.softmax(core.where(tensor(1, *x.shape[1:], dtype=BOOL), x, -30), -1),
            lambda x: core.reduce_max(abs(x), -1) - core.reduce_min(x, -1),
        ]
    ):
        x = tensor(pick(rng, 1, 3), pick(rng, 1, 50), pick(rng, 8, 15, 64, 100))
        agree(processor, function(x), given=spoiled(rng, x), kind="Rows", mapped=case == 0)


@on_each(WIDTHS)
def test_sums_of_columns(processor, rng):
    x = tensor(pick(rng, 1, 2), pick(rng, 9, 700), pick(rng, 2, 5), pick(rng, 4, 7))
    agree(
        processor,
        core.reduce_sum(x * x, 1),
        normalized(x, (1, 3)),
        given=spoiled(rng, x),
        kind="ColumnSums",
        mapped=True,
    )


@on_each(WIDTHS)
def test_attention(processor, rng, monkeypatch):
    monkeypatch.setattr("onnx2jax.rewrite.kernels._MAX_REST", 0)  # the moves that are left stay with XLA
    for case in range(5):
        batch, heads, queries, keys = (
            pick(rng, 1, 2),
            pick(rng, 1, 3),
            pick(rng, 1, 5, 26, 200),
            pick(rng, 2, 16, 33, 150),
        )
        depth, columns = pick(rng, 1, 15, 32), pick(rng, 2, 16, 26, 80)
        inputs = [
            tensor(batch, n, heads, size) for n, size in ((queries, depth), (keys, depth), (keys, columns))
        ]
        q, k, v = (core.transpose(x, (0, 2, 1, 3)) for x in inputs)
        scores = q @ core.transpose(k, (0, 1, 3, 2)) / 4 + tensor(batch, 1, pick(rng, 1, queries), keys)
        weights = core.softmax(scores, -1)
        weights = core.where(core.is_nan(weights), 0, weights) if case % 2 else weights
        y, given = core.transpose(weights @ v, (0, 2, 1, 3)), spoiled(rng, pick(rng, *inputs))
        assert kinds(agree(processor, y, given=given, mapped=not case)) == ["Attend"]


@on_each(WIDTHS)
def test_attention_reads_float16_keys_and_values_as_they_are(processor, rng):
    queries, keys, depth = pick(rng, 1, 30), pick(rng, 9, 40), pick(rng, 15, 32)
    q, k, v = (tensor(2, n, depth, dtype=FLOAT16) for n in (queries, keys, keys))
    y = core.softmax(q @ core.transpose(k, (0, 2, 1)) / 4, -1) @ v
    graph = agree(processor, y, kind="Attend", tolerance=4e-3)  # a probability may round the other way
    assert all(isinstance(user.op, Attend) for x in graph.inputs[1:] for user in graph.users[x])


@on_each(WIDTHS[:1])
def test_a_weighted_sum_of_gathers_is_left_to_xla(processor):
    x, places = tensor(9, 64), core.iota(8, INT32)
    first, second = (core.gather(x, [index], 0, in_range=True) for index in (places, places + 1))
    assert not kinds(agree(processor, first * 0.25 + second * 0.75))


@on_each(WIDTHS)
@pytest.mark.parametrize("reverse", [False, True])
def test_recurrences(processor, reverse, rng):
    length, rows, size = pick(rng, 1, 6), pick(rng, 1, 5, 60), pick(rng, 3, 16, 41)
    matrix, inner = weight("r", size, 3 * size) / 8, weight("u", size, size) / 8

    def step(hidden, memory, x, is_real):
        keep, reset, new = core.split(x + hidden @ matrix, [size] * 3, -1)
        memory = core.sigmoid(keep) * memory + core.tanh((core.sigmoid(reset) * hidden) @ inner + new)
        return [
            core.where(is_real, core.tanh(memory), hidden),
            memory,
            core.where(is_real, memory, 0),
            hidden,
        ]

    xs = [tensor(length, rows, 3 * size), tensor(length, rows, 1, dtype=BOOL)]
    results = core.scan(step, [tensor(rows, size), core.full((rows, size), 0, FLOAT32)], xs, length, reverse)
    assert kinds(agree(processor, *results, given=spoiled(rng, xs[0]), mapped=reverse)) == ["Recurrence"]


@on_each(WIDTHS[:1])
def test_a_loop_that_mixes_its_rows_stays_a_loop(processor):
    matrix = weight("r", 8, 8) / 4
    for mix in (lambda x: core.transpose(x, (1, 0)), lambda x: x[:1] + x, lambda x: core.reverse(x, 0)):
        results = core.scan(lambda state, mix=mix: [core.tanh(mix(state @ matrix))], [tensor(8, 8)], [], 3)
        assert "Recurrence" not in kinds(agree(processor, *results))
