import pytest

from onnx2jax import core
from onnx2jax.core import Graph, ShapeError, TensorType, apply_rule, dtypes
from onnx2jax.core.rebuilding import keep_all

VECTOR = TensorType(dtypes.FLOAT32, (3,))


def names(graph):
    return [node.op.name for node in graph.nodes if isinstance(node.op, core.Unary | core.Binary)]


def test_work_that_is_the_same_on_every_trip_stays_outside():
    x = core.parameter(VECTOR)
    (y,) = core.scan(lambda s: [s + core.exp(x)], [x], [], 4)
    assert names(y.op.body) == ["add"]
    assert names(Graph((x,), (y,))) == ["exp"]


def test_work_stays_inside_its_branch_through_a_rewrite():
    x, c = core.parameter(VECTOR), core.parameter(TensorType(dtypes.BOOL, ()))
    outer = core.exp(x)
    graph = Graph((x, c), core.cond(c, lambda: [core.sqrt(outer)], lambda: [-x]))
    for each in (graph, apply_rule(graph, keep_all)):
        op = each.outputs[0].op
        assert (names(each), names(op.if_true), names(op.if_false)) == (["exp"], ["sqrt"], ["neg"])


@pytest.mark.parametrize(("is_param", "inside"), [(True, ["sqrt", "neg", "mul"]), (False, ["mul"])])
def test_work_on_weights_leaves_its_branch_unless_it_could_spoil_a_gradient(is_param, inside):
    x, c = core.parameter(VECTOR), core.parameter(TensorType(dtypes.BOOL, ()))
    w = core.apply(core.Weight("w", VECTOR, is_param))
    graph = Graph((x, c), core.cond(c, lambda: [x * -core.sqrt(w / 2 + 1)], lambda: [x]))
    for each in (graph, apply_rule(graph, keep_all)):
        assert names(each.outputs[0].op.if_true) == inside


def test_types_must_line_up():
    x, c = core.parameter(VECTOR), core.parameter(TensorType(dtypes.BOOL, ()))
    with pytest.raises(ShapeError, match="next state"):
        core.scan(lambda s: [s[1:]], [x], [], 4)
    with pytest.raises(ShapeError, match="cannot choose"):
        core.cond(c, lambda: [x], lambda: [x[1:]])


def test_a_digest_sees_constants_and_bodies():
    def digest(step):
        x = core.parameter(VECTOR)
        return Graph((x,), core.scan(lambda s: [s * step], [x], [], 4)).digest

    assert digest(0.0) == digest(0.0) != digest(-0.0)
