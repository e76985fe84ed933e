import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, f32, integers, normal
from tests.ops.ml.nodes import check_node, load_node, node, random_trees, stump, votes


def regressor(modes, **options):
    nodes, leaves = random_trees(modes, **options)
    return node("TreeEnsembleRegressor", n_targets=1, **nodes, **votes("target", leaves, lambda *_: [0]))


def rows_with_ties():
    return np.random.default_rng(0).choice(f32([-2, -1, -0.5, 0, 1, 2, np.inf, -np.inf, np.nan]), (200, 4))


@pytest.mark.parametrize("tracks_nan", [False, True])
@pytest.mark.parametrize("modes", [["LT"], ["LEQ", "LT", "GTE", "GT", "EQ"]])
def test_modes_at_ties_infinities_and_nan(modes, tracks_nan):
    check_node(regressor(modes, tracks_nan=tracks_nan), rows_with_ties())


def test_not_equal():
    check_node(regressor(["NEQ", "GT"]), f32(integers(-2, 3, 50, 4)))


@pytest.mark.parametrize("tracks", [0, 1])
def test_nan_follows_its_flag_even_at_not_equal(tracks):
    tree = stump(mode="BRANCH_NEQ", nodes_missing_value_tracks_true=[tracks, 0, 0])
    check_node(tree, f32([[np.nan], [0], [1]]), want=f32([[tracks], [0], [1]]))


@pytest.mark.parametrize("threshold", [0.1, 0.7, -1e-60, 1e300])
@pytest.mark.parametrize(("mode", "test"), [("LEQ", np.less_equal), ("LT", np.less), ("EQ", np.equal)])
def test_double_thresholds_are_exact_for_float_inputs(mode, test, threshold):
    x = f32([[0.1], [0.7], [0], [np.inf]])
    check_node(stump(threshold, f"BRANCH_{mode}"), x, want=f32(test(x.astype(np.float64), threshold)))


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(("mode", "want"), [("LEQ", 1), ("LT", 0), ("GTE", 1), ("GT", 0)])
def test_double_ties_hold_in_either_width(mode, want, x64):
    with jax.enable_x64(x64):
        check_node(stump(0.1, f"BRANCH_{mode}"), np.array([[0.1]]), want=f32([[want]]))


def test_trees_that_are_only_a_leaf():
    check_node(stump(mode="LEAF", target_nodeids=[0, 1]), normal(2, 1), want=f32([[1], [1]]))


def test_transformations_and_no_rows():
    x = normal(3, 5, 4)
    model = load_node(regressor(["LEQ"]), x[0])
    assert str(model.outputs[0].shape) == "(x0, 1)"
    assert_close(jax.jit(jax.vmap(model))(x), [model(rows) for rows in x])
    assert not jax.grad(lambda rows: model(rows).sum())(x[0]).any()
    assert model(x[0, :0]).shape == (0, 1)


def test_the_program_does_not_grow_with_the_trees():
    x = normal(8, 4)
    few, many = (load_node(regressor(["LEQ"], trees=n), x).lower(x).as_text() for n in (200, 400))
    assert many.count("\n") == few.count("\n")


def test_a_tree_too_deep_to_unroll():
    depth = 40  # a chain, in which branch i leaves for leaf i if x <= i
    attributes = {
        "tree_roots": [0],
        "nodes_featureids": [0] * depth,
        "nodes_modes": np.zeros(depth, np.uint8),
        "nodes_splits": np.arange(depth, dtype=np.float32),
        "nodes_truenodeids": range(depth),
        "nodes_falsenodeids": range(1, depth + 1),
        "nodes_trueleafs": [1] * depth,
        "nodes_falseleafs": [0] * (depth - 1) + [1],
        "leaf_targetids": [0] * (depth + 1),
        "leaf_weights": np.arange(depth + 1, dtype=np.float32),
    }
    x = f32([[-1], [16.5], [39], [99]])
    check_node(node("TreeEnsemble", **attributes), x, ml_opset=5, want=f32([[0], [17], [39], [40]]))


def test_a_cycle_is_refused():
    with pytest.raises(onnx2jax.InvalidModelError, match="cycle"):
        load_node(stump(nodes_truenodeids=[0, 0, 0]), normal(2, 1))


def test_a_missing_feature_is_refused():
    with pytest.raises(onnx2jax.ShapeError, match="feature 3"):
        load_node(stump(nodes_featureids=[3, 0, 0]), normal(2, 3))(normal(2, 3))


def test_links_too_wide_to_pack():
    count = 40_000  # of stumps, each on a feature of its own
    attributes = {
        "tree_roots": range(count),
        "nodes_featureids": range(count),
        "nodes_modes": np.zeros(count, np.uint8),
        "nodes_splits": np.zeros(count, np.float32),
        "nodes_truenodeids": [0] * count,
        "nodes_falsenodeids": [1] * count,
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "leaf_targetids": [0, 0],
        "leaf_weights": f32([1, 0]),
    }
    x = normal(2, count)
    check_node(node("TreeEnsemble", **attributes), x, ml_opset=5, want=f32((x <= 0).sum(1, keepdims=True)))
