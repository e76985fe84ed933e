import jax
import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core import TensorType, dtypes
from onnx2jax.core.dtypes import BOOL, INT32, INT64
from onnx2jax.lowering import Context, evaluate
from onnx2jax.numerics import discharge_checks, narrow_integers
from onnx2jax.numerics.ranges import NARROW, find_ranges
from tests.numerics.integer_graphs import random_graph
from tests.padding.graphs import guarded, m, n, padded_graph
from tests.rewrite.graphs import graph_of, tensor

NO_LIMIT = 2**63 - 1


def ids(*shape):
    return core.convert(tensor(*shape, dtype=INT32), INT64)


def wide_values(graph):
    return [y for node in graph.all_nodes() for y in node.outputs if y.dtype in NARROW]


def checked_and_narrowed(graph, narrow_weights=False):
    return narrow_integers(discharge_checks(graph)[0], narrow_weights=narrow_weights)


def compiled(graph):
    return jax.jit(lambda *xs: evaluate(graph, Context(), xs))


def compare_in_numpy(seed):
    graph, draw_inputs = random_graph(seed, in_jax=False)
    narrowed, ranges = narrow_integers(graph, narrow_weights=False), find_ranges(graph)
    for _ in range(4):
        given = dict(zip(graph.inputs, draw_inputs(), strict=True))
        want, got = (core.evaluate_in_numpy(x.outputs, given, lambda _: True) for x in (graph, narrowed))
        for x, known in ranges.values.items():
            assert known.low <= int(want[x].min()) <= int(want[x].max()) <= known.high, (seed, x.op)
        for old, new in zip(graph.outputs, narrowed.outputs, strict=True):
            np.testing.assert_array_equal(got[new], want[old], f"seed {seed}, {old.op}", strict=True)


def compare_in_jax(seed):
    graph, draw_inputs = random_graph(seed, in_jax=True)
    narrowed, ranges = narrow_integers(graph, narrow_weights=False), find_ranges(graph)
    with jax.enable_x64(True):
        both = compiled(core.Graph(graph.inputs, graph.outputs + narrowed.outputs))
        for _ in range(30):
            results = list(map(np.asarray, both(*draw_inputs())))
            for y, want, got in zip(graph.outputs, results, results[len(graph.outputs) :], strict=False):
                assert ranges[y].low <= int(want.min()) <= int(want.max()) <= ranges[y].high, (seed, y.op)
                np.testing.assert_array_equal(got, want, f"seed {seed}, {y.op}", strict=True)


def test_random_graphs_give_what_numpy_gives_in_64_bits():
    for seed in range(150):
        compare_in_numpy(seed)


@pytest.mark.parametrize("seed", range(6))
def test_random_loops_and_branches_give_what_they_gave_in_64_bits(seed):
    compare_in_jax(seed)


def counted_while(limit):
    def trip(go, count, total):
        later = count + 1
        return [(total < 100) & (later < limit), later, total + core.convert(count, total.dtype)]

    return core.while_loop(trip, [core.constant(True), core.constant(0, INT64), tensor()])[1]


def masked_scan():
    def step(count, last, row):
        (later,) = core.cond(row[0] > 0, lambda: [count + 2], lambda: [count])
        return [later, core.where(row[1] > 0, core.argmax(row, 0), last), count * last]

    return core.scan(step, [core.constant(0, INT64)] * 2, [tensor(9, 3)], 9)[2]


def positions():
    mask = core.convert(core.not_equal(ids(2, 8), 1), INT64)
    return core.take(tensor(10, 4), core.cumulative("sum", mask, 1) * mask + 1)


ORDINARY = {
    "lookup": lambda: core.take(tensor(100, 4), ids(2, 8)),
    "lookup on a symbolic axis": lambda: core.take(tensor(n, 4), ids(m)),
    "positions from a mask": positions,
    "argmax": lambda: core.argmax(ids(2, 8), 1) * 1000 + 5,
    "top k": lambda: core.stack(core.top_k(ids(8), 3)),
    "argsort": lambda: core.argsort([tensor(8)]),
    "a sentinel as a limit": lambda: core.clip(ids(3), -NO_LIMIT, NO_LIMIT) < NO_LIMIT,
    "a sentinel as a fill": lambda: core.reduce_min(core.where(tensor(3, dtype=BOOL), ids(3), NO_LIMIT)) < 7,
    "a sum that is cast to 32 bits": lambda: core.reduce_sum(ids(2, 8), 1) - 1,
    "an index from a float": lambda: core.take(tensor(5), core.convert(tensor(3), INT64)),
    "a remainder": lambda: core.convert(core.binary("rem", ids(3), 1000) * 1000, dtypes.FLOAT32),
    "positions after a start": lambda: core.take(tensor(9), ids() + core.iota(3)),
    "a window": lambda: core.dynamic_slice(tensor(9), 0, ids(), 2),
    "a while loop with a limit": lambda: core.convert(counted_while(ids()), dtypes.FLOAT32),
    "a masked scan": lambda: core.convert(masked_scan(), dtypes.FLOAT32),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_graph_keeps_no_64_bit_value(name):
    y = ORDINARY[name]()
    graph = graph_of(core.convert(y, INT32) if y.dtype == INT64 else y)
    assert not wide_values(checked_and_narrowed(graph))


def test_a_padded_graph_keeps_no_64_bit_value():
    def function(x):
        rows = core.reshape(core.concat([x, core.reverse(x, 1)], 1), (2 * n, m))
        return core.scan(lambda row: [core.take(row, core.argmax(row, 0))], [], [rows], 2 * n)

    graph = padded_graph(guarded(function, [[m, n]]))
    assert not wide_values(narrow_integers(graph, narrow_weights=False))


def test_a_hash_stays_wide_and_its_index_does_not():
    index = core.binary("rem", ids(3) * 1000003 + ids(3), 1000)
    graph = narrow_integers(graph_of(core.gather(tensor(1000), [index])), narrow_weights=False)
    assert graph.outputs[0].inputs[1].dtype == INT32
    assert core.Binary("mul") in [y.op for y in wide_values(graph)]


def test_a_product_of_symbolic_sizes_stays_wide():
    graph = graph_of(core.convert(core.constant(n * (n - 1)), dtypes.FLOAT32))
    assert wide_values(narrow_integers(graph, narrow_weights=False))


@pytest.mark.parametrize("narrow_weights", [False, True])
def test_a_weight_is_narrowed_only_on_request(narrow_weights):
    table = core.apply(core.Weight("table", TensorType(INT64, (5,))))
    graph = checked_and_narrowed(graph_of(core.take(table, ids(2)) > 3), narrow_weights)
    assert graph.weights == ("table",)
    assert bool(wide_values(graph)) != narrow_weights
