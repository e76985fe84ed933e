import numpy as np
import pytest

import onnx2jax
from tests.models import f32, integers, normal, reference
from tests.ops.ml.nodes import check_node, floats, load_node, node, random_trees, stump, votes


def classifier(targets_of, weights=floats, **attributes):
    nodes, leaves = random_trees(["LEQ"])
    attributes |= nodes | votes("class", leaves, targets_of, weights)
    return node("TreeEnsembleClassifier", outputs="label y", **attributes)


def shares(count):
    return np.random.default_rng(0).uniform(0, 0.2, count).tolist()


@pytest.mark.parametrize("ml_opset", [1, 3])
@pytest.mark.parametrize("x", [normal(9, 4), integers(-3, 3, 9, 4)], ids=["floats", "integers"])
def test_classifier(x, ml_opset):
    attributes = {
        "classlabels_strings": ["a", "b", "c"],
        "base_values": floats(3),
        "post_transform": "SOFTMAX",
    }
    check_node(classifier(lambda tree, _: [tree % 3], **attributes), x, ml_opset=ml_opset)


@pytest.mark.parametrize(
    ("target", "weights", "post_transform", "base"),
    [
        (0, shares, "NONE", []),
        (0, floats, "NONE", []),
        (0, floats, "LOGISTIC", [0.3]),
        (1, shares, "NONE", []),
        (1, floats, "SOFTMAX", []),
    ],
)
def test_binary_classifier_with_one_score(target, weights, post_transform, base):
    attributes = {"classlabels_int64s": [5, 7], "base_values": base, "post_transform": post_transform}
    check_node(classifier(lambda *_: [target], weights, **attributes), 2 * normal(40, 4))


def test_binary_classifier_with_two_scores_gives_the_top_class():
    x = 2 * normal(40, 4)
    labels, scores = load_node(classifier(lambda *_: [0, 1], shares, classlabels_int64s=[5, 7]), x)(x)
    np.testing.assert_array_equal(labels, np.array([5, 7])[np.argmax(scores, 1)])


@pytest.mark.parametrize(("base", "want"), [([0.25, 0.25], [0.25, 0.75]), ([0.25, 2.0], [0.75, 2.0])])
def test_one_score_with_two_base_values(base, want):
    leaf = {
        f"nodes_{name}": [0] for name in ("treeids", "nodeids", "featureids", "truenodeids", "falsenodeids")
    }
    leaf |= {"nodes_modes": ["LEAF"], "nodes_values": [0.0]} | votes("class", [(0, 0)], lambda *_: [0])
    attributes = leaf | {"class_weights": [0.5], "classlabels_int64s": [5, 7], "base_values": base}
    model = node("TreeEnsembleClassifier", outputs="label y", **attributes)
    check_node(model, normal(1, 1), want=(np.array([7]), f32([want])))


def test_a_tie_goes_to_the_first_class_whatever_the_order_of_the_votes():
    count = 100
    trees = {
        f"nodes_{name}": [0] * count for name in ("nodeids", "featureids", "truenodeids", "falsenodeids")
    }
    trees |= {"nodes_treeids": range(count), "nodes_modes": ["LEAF"] * count, "nodes_values": [0.0] * count}
    for seed in range(4):
        ids = np.random.default_rng(seed).permutation([0] * 20 + [1, 2] * 40).tolist()
        cast = {"class_treeids": range(count), "class_nodeids": [0] * count, "class_weights": [0.01] * count}
        attributes = trees | cast | {"class_ids": ids, "classlabels_int64s": [0, 1, 2]}
        check_node(node("TreeEnsembleClassifier", outputs="label y", **attributes), normal(2, 1))


def ensemble(dtype, **changes):
    """Two trees that share a branch and some leaves."""
    attributes = {
        "n_targets": 2,
        "tree_roots": [3, 1],
        "nodes_modes": np.uint8([6, 6, 1, 3]),
        "nodes_featureids": [0, 1, 1, 0],
        "nodes_splits": np.array([0, 0, 2, 1], dtype),
        "nodes_trueleafs": [1, 0, 1, 0],
        "nodes_truenodeids": [0, 2, 1, 0],
        "nodes_falseleafs": [0, 1, 1, 1],
        "nodes_falsenodeids": [2, 3, 2, 3],
        "nodes_missing_value_tracks_true": [0, 1, 0, 1],
        "membership_values": np.array([2, 4, 5, np.nan, 1, 3, np.nan], dtype),
        "leaf_targetids": [0, 1, 0, 1],
        "leaf_weights": np.array([1, 10, 100, 1000], dtype),
    }
    return node("TreeEnsemble", **attributes | changes)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_tree_ensemble_with_sets_and_shared_nodes(dtype):
    x = np.random.default_rng(0).choice([0, 1, 2, 3, 4, 5, np.nan], (100, 2)).astype(dtype)
    check_node(ensemble(dtype), x, ml_opset=5, want=reference)


def test_tree_ensemble_numbers_its_options():
    averaged_and_logistic = ensemble(np.float32, aggregate_function=0, post_transform=2)
    want = 1 / (1 + np.exp(-f32([[1 / 2, 10 / 2]])))
    check_node(averaged_and_logistic, f32([[2, 1]]), ml_opset=5, want=want)


@pytest.mark.parametrize(
    ("broken", "ml_opset", "message"),
    [
        (stump(nodes_truenodeids=[9, 0, 0]), 3, "tree 0 has no node 9"),
        (stump(nodes_nodeids=[0, 1, 1]), 3, "same id"),
        (stump(nodes_featureids=[0]), 3, "nodes_featureids has 1 elements"),
        (stump(target_ids=[0, 1]), 3, "target_ids holds 1"),
        (stump(mode="BRANCH"), 3, "mode"),
        (stump(base_values=[1.0, 2.0]), 3, "base_values"),
        (ensemble(np.float32, tree_roots=[4]), 5, "tree_roots holds 4"),
        (ensemble(np.float32, membership_values=f32([1, np.nan])), 5, "has 1 sets"),
    ],
)
def test_malformed_trees(broken, ml_opset, message):
    with pytest.raises(onnx2jax.InvalidModelError, match=message):
        load_node(broken, normal(2, 2), ml_opset=ml_opset)
