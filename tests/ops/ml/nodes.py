"""Models of one ai.onnx.ml node, and random trees to put in them."""

import jax
import numpy as np
from onnx import helper, numpy_helper

import onnx2jax
from tests.models import build, check


def strings(values):
    return np.array(values, object)


def node(name, inputs="x", outputs="y", domain="ai.onnx.ml", **attributes):
    """NumPy arrays become tensor attributes, and empty lists are left out."""
    given = {
        key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        for key, value in attributes.items()
        if not (isinstance(value, list) and not value)
    }
    return helper.make_node(name, inputs.split(), outputs.split(), domain=domain, **given)


def check_node(node, x, **options):
    return check([node], {"x": x}, outputs=" ".join(node.output), **options)


def load_node(node, x, **options):
    return onnx2jax.load(build([node], {"x": x}, outputs=" ".join(node.output), **options))


def scratch_mb(function, *shapes):
    """The temporary memory that XLA plans for float32 arguments of these shapes. Nothing is run."""
    specs = (jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    return jax.jit(function).lower(*specs).compile().memory_analysis().temp_size_in_bytes >> 20


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).ravel().tolist()


def random_trees(modes, *, trees=5, features=4, tracks_nan=False, seed=0):
    """The `nodes_*` attributes of trees with whole thresholds, and the (tree, node) of each leaf."""
    rng, rows = np.random.default_rng(seed), []
    for tree in range(trees):
        depths = [0]
        for index, depth in enumerate(depths):
            is_leaf = depth == 5 or rng.random() < 0.2
            children = (0, 0) if is_leaf else (len(depths) + rng.permutation(2)).tolist()
            depths += [] if is_leaf else [depth + 1] * 2
            mode = "LEAF" if is_leaf else f"BRANCH_{rng.choice(modes)}"
            test = int(rng.integers(features)), float(rng.integers(-2, 3))
            rows.append((tree, index, mode, *test, *children, int(tracks_nan and rng.random() < 0.5)))
    names = "treeids nodeids modes featureids values truenodeids falsenodeids missing_value_tracks_true"
    columns = zip(names.split(), zip(*rows, strict=True), strict=True)
    return {f"nodes_{name}": list(column) for name, column in columns}, [
        r[:2] for r in rows if r[2] == "LEAF"
    ]


def votes(prefix, leaves, targets_of, weights=floats):
    """The `target_*` or `class_*` attributes. `targets_of(tree, node)` lists what a leaf votes for."""
    rows = [(tree, index, target) for tree, index in leaves for target in targets_of(tree, index)]
    columns = zip(("treeids", "nodeids", "ids"), zip(*rows, strict=True), strict=True)
    return {f"{prefix}_weights": weights(len(rows))} | {f"{prefix}_{name}": list(c) for name, c in columns}


def stump(threshold=0.0, mode="BRANCH_LEQ", **changes):
    """A regressor of one branch, which gives 1 if its test is true and 0 if not."""
    attributes = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": [mode, "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values_as_tensor": np.array([threshold, 0, 0], np.float64),
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "n_targets": 1,
    } | votes("target", [(0, 1), (0, 2)], lambda *_: [0], lambda _: [1.0, 0.0])
    return node("TreeEnsembleRegressor", **attributes | changes)
