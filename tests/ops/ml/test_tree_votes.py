import pytest

from tests.models import f32, normal
from tests.ops.ml.nodes import check_node, node, random_trees, stump, votes


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(
    ("targets", "targets_of"),
    [(3, lambda *_: [0, 1, 2]), (4, lambda tree, leaf: [leaf % 3]), (20, lambda tree, leaf: [leaf % 20])],
    ids=["full rows", "sparse rows", "scattered"],
)
def test_aggregates(aggregate, targets, targets_of):
    nodes, leaves = random_trees(["LEQ"])
    attributes = nodes | votes("target", leaves, targets_of)
    regressor = node("TreeEnsembleRegressor", n_targets=targets, aggregate_function=aggregate, **attributes)
    check_node(regressor, normal(30, 4))


def test_a_target_without_votes_still_gets_its_base_value():
    check_node(stump(n_targets=2, base_values=[10.0, 20.0]), f32([[-1]]), want=f32([[11, 20]]))
