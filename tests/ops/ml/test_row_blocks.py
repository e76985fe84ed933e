"""Forests and support vector machines on batches that are too large to take at once."""

import jax
import numpy as np
import pytest

from onnx2jax.ops.ml import row_blocks
from tests.models import assert_close, f32, normal
from tests.ops.ml.nodes import check_node, floats, load_node, node, random_trees, scratch_mb, votes


def regressor(size, targets=1, targets_of=lambda *_: [0], **attributes):
    nodes, leaves = random_trees(["LEQ", "GT", "EQ"], trees=size, tracks_nan=True)
    attributes |= nodes | votes("target", leaves, targets_of)
    return node("TreeEnsembleRegressor", n_targets=targets, **attributes)


def classifier(size):
    nodes, leaves = random_trees(["LEQ"], trees=size)
    attributes = nodes | votes("class", leaves, lambda *_: range(10))
    return node("TreeEnsembleClassifier", outputs="label y", classlabels_int64s=range(10), **attributes)


def chains(size, depth, members=0):
    """Trees that each enter one chain of branches at its top. With `members`, a branch tests for a set."""
    sets = np.pad(
        f32(np.arange(members) + np.arange(depth)[:, None] * -2), [(0, 0), (0, 1)], constant_values=np.nan
    )
    return node(
        "TreeEnsemble",
        n_targets=1,
        tree_roots=[0] * size,
        nodes_featureids=[i % 4 for i in range(depth)],
        nodes_modes=np.full(depth, 6 if members else 0, np.uint8),
        nodes_splits=normal(depth) - 1,
        nodes_truenodeids=range(depth),
        nodes_falsenodeids=range(1, depth + 1),
        nodes_trueleafs=[1] * depth,
        nodes_falseleafs=[0] * (depth - 1) + [1],
        leaf_targetids=[0] * (depth + 1),
        leaf_weights=normal(depth + 1),
        **({"membership_values": sets.ravel()} if members else {}),
    )


def svm_regressor(size, gamma=0.1):
    kernel = {"kernel_type": "RBF", "kernel_params": [gamma, 0.0, 0.0], "support_vectors": floats(size, 4)}
    return node("SVMRegressor", n_supports=size, coefficients=floats(size), rho=[0.5], **kernel)


def svm_classifier(size):
    return node(
        "SVMClassifier",
        outputs="label y",
        classlabels_ints=[0, 1, 2],
        vectors_per_class=[size] * 3,
        kernel_type="RBF",
        kernel_params=[0.1, 0.0, 0.0],
        support_vectors=floats(3 * size, 4),
        coefficients=floats(2, 3 * size),
        rho=floats(3),
        prob_a=[-1.0] * 3,
        prob_b=floats(3),
    )


# Each takes the number of trees or support vectors.
MODELS = {
    "sum": regressor,
    "average of rows": lambda size: regressor(size, 8, lambda *_: range(8), aggregate_function="AVERAGE"),
    "least of rows": lambda size: regressor(size, 3, lambda *_: range(3), aggregate_function="MIN"),
    "most of scattered": lambda size: regressor(size, 12, lambda _, i: [i % 12], aggregate_function="MAX"),
    "classifier": classifier,
    "stumps": lambda size: chains(size, 1),
    "deep": lambda size: chains(size, 40),
    "sets": lambda size: chains(size, 3, members=50),
    "svm": svm_regressor,
    "narrow svm": lambda size: svm_regressor(size, gamma=20.0),
    "svm classifier": svm_classifier,
}


def opset(model):
    return {"ml_opset": 5 if model.op_type == "TreeEnsemble" else 3}


def load(model):
    return load_node(model, f32([[0] * 4]), **opset(model))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(row_blocks, "_BLOCK_ELEMENTS", 64)


@pytest.mark.parametrize("name", MODELS)
def test_scratch_memory_for_a_million_rows(name):
    """One float for each row and tree, or each row and vector, would be 1,144 MB."""
    assert scratch_mb(load(MODELS[name](300)), (1_000_000, 4)) <= 300


def test_scratch_memory_of_a_gradient():
    model = load(svm_regressor(300))
    assert scratch_mb(jax.grad(lambda x: model(x).sum()), (1_000_000, 4)) <= 300


def test_a_medium_batch_needs_no_loop():
    model = load(regressor(300))
    assert "while" not in model.lower(normal(10_000, 4)).as_text()
    assert "while" in model.lower(normal(100_000, 4)).as_text()


@pytest.mark.parametrize("name", MODELS)
def test_results_in_blocks(name, small_blocks):
    model = MODELS[name](5)
    x = normal(67, 4)
    if name == "sets":
        x = np.round(3 * x)  # ONNX Runtime is right only for whole numbers
    check_node(model, x, **opset(model))


@pytest.mark.parametrize("name", ["sum", "svm"])
def test_vmap_and_grad_in_blocks(name, monkeypatch):
    def results(in_blocks):
        source = MODELS[name](5)
        source.name = f"in blocks: {in_blocks}"  # equal models would share one plan
        model = load(source)
        assert ("while" in model.lower(x[0]).as_text()) == in_blocks
        return jax.vmap(model)(x), jax.grad(lambda rows: (model(rows) ** 2).sum())(x[0])

    x = normal(2, 29, 4)
    whole = results(False)
    monkeypatch.setattr(row_blocks, "_BLOCK_ELEMENTS", 64)
    for got, want in zip(results(True), whole, strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("name", ["sum", "most of scattered", "deep", "svm classifier"])
def test_export_with_any_number_of_rows(name, small_blocks):
    model = load(MODELS[name](5))
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    exported = jax.export.export(jax.jit(model))(rows)
    for x in (normal(1, 4), normal(29, 4)):
        jax.tree.map(assert_close, exported.call(x), model(x))


def test_scratch_memory_of_an_export():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), np.float32)
    exported = jax.export.export(jax.jit(load(regressor(300))))(rows)
    assert scratch_mb(exported.call, (1_000_000, 4)) <= 300
