import jax
import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core import ShapeError
from onnx2jax.core.dtypes import BOOL, FLOAT32, INT32, INT64
from onnx2jax.lowering import Context, evaluate
from onnx2jax.numerics import discharge_checks, offending_value
from tests.padding.graphs import guarded, m, n, padded_graph
from tests.rewrite.graphs import count, graph_of, run, tensor


def below(x, limit):
    return core.check(x, x < limit, f"{{}} is not below {limit}")


def failure(graph, *inputs):
    """The message of the check that fails first, or None."""
    graph = core.apply_rule(graph, core.keep_all)
    plain, checks = discharge_checks(graph)
    assert not any(isinstance(node.op, core.Check) for node in plain.all_nodes())
    assert [y.type for y in plain.outputs] == [*(y.type for y in graph.outputs), core.TensorType(INT32, ())]
    code = int(run(plain, *inputs)[-1])
    return checks[code - 1].op.message(run(offending_value(graph, code), *inputs)[0]) if code else None


def test_the_first_failure_is_reported_with_its_first_element():
    graph = graph_of(below(below(tensor(2, 2, dtype=INT32), 10) * 2, 12))
    assert failure(graph, np.int32([[1, 2], [3, 4]])) is None
    assert failure(graph, np.int32([[1, 7], [8, 4]])) == "14 is not below 12"
    assert failure(graph, np.int32([[1, 7], [11, 12]])) == "11 is not below 10"


def test_a_known_condition_is_decided_at_once():
    x = core.constant([1, 5, 6])
    assert below(x, 7) is x
    with pytest.raises(ShapeError, match="5 is not below 4"):
        below(x, 4)
    assert below(size := core.constant(n), 4) is size


def test_numpy_evaluates_a_check_only_if_it_holds():
    y = below(x := tensor(2), 3)
    assert y in core.evaluate_in_numpy([y], {x: np.float32([1, 2])}, lambda _: True)
    assert y not in core.evaluate_in_numpy([y], {x: np.float32([1, 3])}, lambda _: True)


def test_a_proved_check_costs_nothing():
    best = core.argmax(tensor(2, 5), 1)
    plain, checks = discharge_checks(graph_of(below(best, 5)))
    assert (plain.outputs, checks) == ((best,), ())
    assert discharge_checks(plain)[0] is plain
    assert len(discharge_checks(graph_of(below(best, 4)))[1]) == 1


def test_positions_that_come_from_sizes_need_no_check_on_any_size():
    x = tensor(m, n)
    rows, columns = core.broadcast_together(core.iota(m)[:, None], core.argmax(x, 1)[:, None])
    pairs = core.stack([rows, columns], -1)
    lookups = [
        core.take(x, pairs[..., 0], 0),
        core.take(x, pairs[..., 1], 1),
        core.take(x, core.iota(m - 1) + 1),
    ]
    assert not count(graph_of(*lookups), core.Check)
    for wrong in (pairs[..., 1], core.iota(m) + 1, core.top_k(x, 1)[1]):
        assert count(graph_of(core.take(x, wrong, 0)), core.Check)


def test_equal_checks_are_made_once():
    x = tensor(3, dtype=INT64)
    plain, checks = discharge_checks(graph_of(below(x + 1, 5), below(x + 1, 5), below(x + 1, 6)))
    assert len(checks) == count(plain, core.Reduce) == 2


def test_a_check_counts_only_in_the_branch_that_is_taken():
    take, x = tensor(dtype=BOOL), tensor()
    graph = graph_of(*core.cond(take, lambda: [below(x, 3)], lambda: [below(x, 3) * 0 + below(x, 2)]))
    assert failure(graph, True, 2.5) is None
    assert failure(graph, False, 2.5) == "2.5 is not below 2"
    assert failure(graph, False, 4.0) == "4.0 is not below 3"


def test_a_check_of_weights_alone_stays_in_its_branch():
    table = core.apply(core.Weight("table", core.TensorType(FLOAT32, ())))
    graph = graph_of(*core.cond(tensor(dtype=BOOL), lambda: [below(table, 3)], lambda: [table]))
    plain, _ = discharge_checks(core.apply_rule(graph, core.keep_all))
    assert [evaluate(plain, Context(), [take], {"table": 5.0})[-1] for take in (False, True)] == [0, 1]


@pytest.mark.parametrize("nested", [False, True])
def test_a_check_that_is_the_same_on_every_trip_stays_in_its_loop(nested):
    go, x = tensor(dtype=BOOL), tensor()

    def trip(go, total):
        y = core.cond(x > 0, lambda: [below(x, 3)], lambda: [x])[0] if nested else below(x, 3)
        return [core.constant(False), total + y]

    graph = graph_of(core.while_loop(trip, [go, x])[1])
    assert failure(graph, False, 4.0) is None
    assert failure(graph, True, 4.0) == "4.0 is not below 3"


def test_a_scan_reports_the_earliest_step():
    def step(total, x):
        return [below(total, 100) + below(x, 10), x]

    graph = graph_of(*core.scan(step, [core.constant(0, INT32)], [tensor(3, dtype=INT32)], 3))
    assert failure(graph, np.int32([1, 2, 3])) is None
    assert failure(graph, np.int32([1, 500, 20])) == "500 is not below 10"


def test_a_while_loop_stops_at_a_fault_and_does_not_start_after_one():
    def forever(x, limit):
        def trip(go, y):
            return [y > -1, y + 1 if limit is None else below(y, limit) + 1]

        return core.while_loop(trip, [core.constant(True), x])[1]

    assert failure(graph_of(forever(tensor(), 5)), 0.0) == "5.0 is not below 5"
    assert failure(graph_of(forever(below(tensor(), 5), None)), 6.0) == "6.0 is not below 5"


def test_a_check_counts_inside_a_gradient_and_a_composite():
    x = tensor(2)
    inner = core.composite(core.Gelu(False), below(x, 5) * 2, [x])
    graph = graph_of(*core.grad(lambda y: [below(y, 8) * y], [inner]))
    assert failure(graph, np.float32([1, 2])) is None
    assert failure(graph, np.float32([1, 4.5])) == "9.0 is not below 8"
    assert failure(graph, np.float32([6, 4.5])) == "6.0 is not below 5"


def test_symbolic_shapes_are_checked():
    plain, _ = discharge_checks(graph_of(below(tensor(n), 3)))
    (size,) = jax.export.symbolic_shape("n")
    function = jax.jit(lambda x: evaluate(plain, Context(sizes={"n": size}), [x])[-1])
    exported = jax.export.export(function)(jax.ShapeDtypeStruct((size,), np.float32))
    assert [exported.call(np.arange(k, dtype=np.float32)) for k in (3, 4)] == [0, 1]


def test_padding_fails_no_check():
    def function(x, y):
        return [below(x, 3), *core.scan(lambda row: [row + below(y, 2)], [], [x], m)]

    graph, x = padded_graph(guarded(function, [[m, n], []])), np.full((5, 7), 9, np.float32)
    x[:2, :3] = 1
    assert failure(graph, x, 1.0, np.int32([2, 3])) is None
    assert failure(graph, x, 1.0, np.int32([2, 4])) == "9.0 is not below 3"
    assert failure(graph, x, 2.0, np.int32([0, 3])) is None
    assert failure(graph, x, 2.0, np.int32([1, 3])) == "2.0 is not below 2"
