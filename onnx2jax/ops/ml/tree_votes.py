"""Combining the votes of the leaves that a row reaches into a score for each target.

A vote is a weight that a leaf gives to one target, which is a class or an output of a regressor.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnx2jax import core
from onnx2jax.core import ShapeError, Value
from onnx2jax.core.dtypes import INT32, Array
from onnx2jax.ops.ml.row_blocks import in_row_blocks
from onnx2jax.ops.ml.tree_descent import Forest, reach_leaves

AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")  # numbered as TreeEnsemble numbers them

_REDUCTIONS: dict[str, tuple[Literal["sum", "min", "max"], core.ScatterMode, np.ufunc]] = {
    "AVERAGE": ("sum", "add", np.add),
    "SUM": ("sum", "add", np.add),
    "MIN": ("min", "min", np.minimum),
    "MAX": ("max", "max", np.maximum),
}

# Up to this many targets, adding whole rows that are mostly zeros beats scattering single votes.
_MAX_SPARSE_ROW = 8


@dataclass(frozen=True, eq=False)
class Votes:
    """The votes of all leaves, as arrays with an element for each vote. A leaf may cast any number."""

    leaves: Array
    targets: Array
    weights: Array


def tally(x: Value, forest: Forest, votes: Votes, targets: int, aggregate: str) -> Value:
    """Each row's score for each target, as [rows, targets]. A target that no leaf votes for scores 0."""
    core.check_choice("aggregate_function", aggregate, AGGREGATES)
    if core.exceeds(int(forest.features.max(initial=-1)) + 1, x.shape[1]):
        raise ShapeError(f"a tree tests feature {forest.features.max()}, but the input is {x}")
    # For each row and tree there is a set of members to compare with, and later the votes of a leaf.
    per_tree = max(forest.members.shape[1], 1 if _is_scattered(votes, targets) else targets)
    (scores,) = in_row_blocks(
        lambda rows: [_scores(rows, forest, votes, targets, aggregate)], x, len(forest.roots) * per_tree
    )
    return scores


def _is_scattered(votes: Votes, targets: int) -> bool:
    """Whether each leaf's one vote is put in its place, rather than kept as a row with all targets."""
    return targets > _MAX_SPARSE_ROW and bool(np.bincount(votes.leaves).max(initial=0) <= 1)


def _scores(x: Value, forest: Forest, votes: Votes, targets: int, aggregate: str) -> Value:
    reduction, mode, ufunc = _REDUCTIONS[aggregate]
    nothing = core.identity_of(reduction, x.dtype)
    slots, leaf_at = reach_leaves(x, forest)
    leaves = 2 + max(leaf_at.max(initial=-1), votes.leaves.max(initial=-1))  # the last is for branches

    def reached(by_leaf: Array, dtype: core.dtypes.DType) -> Value:
        return core.gather(core.constant(by_leaf[leaf_at], dtype), [slots], in_range=True)

    if _is_scattered(votes, targets):
        weight, target = np.full(leaves, nothing, float), np.zeros(leaves, INT32)
        weight[votes.leaves], target[votes.leaves] = votes.weights, votes.targets
        places = [core.iota(x.shape[0], INT32), reached(target, INT32)]
        empty = core.full((x.shape[0], targets), nothing, x.dtype)
        scores = core.scatter(empty, places, reached(weight, x.dtype), mode=mode)
    else:
        rows = np.full((leaves, targets), nothing, x.dtype)
        ufunc.at(rows, (votes.leaves, votes.targets), votes.weights.astype(x.dtype))
        scores = core.reduce(reduction, reached(rows, x.dtype), 0)
    if aggregate == "AVERAGE":
        return scores / max(len(forest.roots), 1)
    return scores if aggregate == "SUM" else core.where(core.equal(scores, nothing), 0, scores)
