"""The operators TreeEnsemble, TreeEnsembleRegressor and TreeEnsembleClassifier.

This file checks their attributes and reads them into a `Forest` and its `Votes`. `tree_descent.py` finds
the leaves that each row reaches, and `tree_votes.py` combines those leaves' votes into scores.
"""

from collections.abc import Sequence
from typing import TypedDict, Unpack

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import FLOAT64, INT64, Array
from onnx2jax.ops.attributes import as_indices, check_length, check_parallel, one_of
from onnx2jax.ops.ml.scores import POST_TRANSFORMS, as_rows, both_classes, final_scores, label, transform
from onnx2jax.ops.ml.tree_descent import MEMBER, MODES, Forest
from onnx2jax.ops.ml.tree_votes import AGGREGATES, Votes, tally
from onnx2jax.ops.registry import ML, operator

_TIE = 1e-6
_LEAF = len(MODES)
_MODE_NUMBERS = {**{name: number for number, name in enumerate(MODES[:MEMBER])}, "LEAF": _LEAF}


@operator("TreeEnsemble", since=5, domain=ML)
def tree_ensemble(
    x: Value,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: Array,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: Array,
    nodes_splits: Array,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: Array | None = None,
    n_targets: int | None = None,
    nodes_hitrates: Array | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Value:
    core.check_choice("aggregate_function", aggregate_function, range(len(AGGREGATES)))
    core.check_choice("post_transform", post_transform, range(len(POST_TRANSFORMS)))
    modes = as_indices("nodes_modes", nodes_modes.ravel(), len(MODES))
    splits, weights = nodes_splits.ravel().astype(FLOAT64), leaf_weights.ravel().astype(FLOAT64)
    check_parallel(leaf_weights=weights, leaf_targetids=leaf_targetids)
    check_parallel(
        nodes_modes=modes,
        nodes_splits=splits,
        nodes_featureids=nodes_featureids,
        nodes_falseleafs=nodes_falseleafs,
        nodes_falsenodeids=nodes_falsenodeids,
        nodes_trueleafs=nodes_trueleafs,
        nodes_truenodeids=nodes_truenodeids,
    )
    is_leaf = np.array([nodes_falseleafs, nodes_trueleafs], bool).T
    children = np.array([nodes_falsenodeids, nodes_truenodeids], INT64).T
    as_indices("the list of children that are leaves", children[is_leaf], len(weights))
    as_indices("the list of children that are branches", children[~is_leaf], len(modes))
    forest = Forest(
        roots=as_indices("tree_roots", tree_roots, len(modes)),
        features=as_indices("nodes_featureids", nodes_featureids),
        modes=modes,
        thresholds=splits,
        nan_is_true=_nan_is_true(nodes_missing_value_tracks_true, len(modes)),
        children=children + is_leaf * len(modes),
        members=_member_rows(membership_values, int((modes == MEMBER).sum())),
    )
    targets = _target_count(n_targets, leaf_targetids)
    votes = Votes(np.arange(len(weights)), as_indices("leaf_targetids", leaf_targetids, targets), weights)
    scores = tally(as_rows(x), forest, votes, targets, AGGREGATES[aggregate_function])
    return core.convert(transform(scores, POST_TRANSFORMS[post_transform]), x.dtype)


class _NodeAttributes(TypedDict, total=False):
    """The attributes that describe the trees of a regressor or a classifier. Hit rates are only hints."""

    nodes_falsenodeids: Sequence[int]
    nodes_featureids: Sequence[int]
    nodes_hitrates: Sequence[float]
    nodes_hitrates_as_tensor: Array
    nodes_missing_value_tracks_true: Sequence[int]
    nodes_modes: Sequence[str]
    nodes_nodeids: Sequence[int]
    nodes_treeids: Sequence[int]
    nodes_truenodeids: Sequence[int]
    nodes_values: Sequence[float]
    nodes_values_as_tensor: Array


@operator("TreeEnsembleRegressor", domain=ML)
def tree_ensemble_regressor(
    x: Value,
    *,
    aggregate_function: str = "SUM",
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    n_targets: int | None = None,
    post_transform: str = "NONE",
    target_ids: Sequence[int] = (),
    target_nodeids: Sequence[int] = (),
    target_treeids: Sequence[int] = (),
    target_weights: Sequence[float] = (),
    target_weights_as_tensor: Array | None = None,
    **nodes: Unpack[_NodeAttributes],
) -> Value:
    weights = _numbers(target_weights, target_weights_as_tensor)
    check_parallel(
        target_ids=target_ids,
        target_nodeids=target_nodeids,
        target_treeids=target_treeids,
        target_weights=weights,
    )
    targets = _target_count(n_targets, target_ids)
    forest, leaves = _read_nodes(nodes, target_treeids, target_nodeids)
    votes = _at_leaves(leaves, as_indices("target_ids", target_ids, targets), weights)
    scores = tally(as_rows(x), forest, votes, targets, aggregate_function)
    return final_scores(_plus(scores, _numbers(base_values, base_values_as_tensor)), post_transform)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_ensemble_classifier(
    x: Value,
    *,
    base_values: Sequence[float] = (),
    base_values_as_tensor: Array | None = None,
    class_ids: Sequence[int] = (),
    class_nodeids: Sequence[int] = (),
    class_treeids: Sequence[int] = (),
    class_weights: Sequence[float] = (),
    class_weights_as_tensor: Array | None = None,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: str = "NONE",
    **nodes: Unpack[_NodeAttributes],
) -> tuple[Value, Value]:
    """The label and the scores of each row, from the votes of the trees.

    Converters give a binary model one score, which is the second class's though it is filed under 0.
    """
    labels = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings)
    weights = _numbers(class_weights, class_weights_as_tensor)
    base = _numbers(base_values, base_values_as_tensor)
    check_parallel(
        class_ids=class_ids, class_nodeids=class_nodeids, class_treeids=class_treeids, class_weights=weights
    )
    forest, leaves = _read_nodes(nodes, class_treeids, class_nodeids)
    votes = _at_leaves(leaves, as_indices("class_ids", class_ids, len(labels)), weights)
    # Its base value may be given once or twice. Two that differ are one for each class.
    has_one_score = len(labels) == 2 and len(np.unique(votes.targets)) == 1 and len(np.unique(base)) <= 1
    is_probability = bool((weights >= 0).all())
    if has_one_score and votes.targets[0] == 0:
        check_length("base_values", base, 0, 1, 2)
        score = _plus(tally(as_rows(x), forest, votes, 1, "SUM"), base[:1])
        scores = ranked = both_classes(score, post_transform, is_probability=is_probability)
    else:
        scores = ranked = _plus(tally(as_rows(x), forest, votes, len(labels), "SUM"), base)
        if has_one_score and not base.size:
            ranked = both_classes(scores[:, 1:], post_transform, is_probability=is_probability)
    return label(labels, _top_class(ranked)), final_scores(scores, post_transform)


def _top_class(scores: Value) -> Value:
    """The class with the highest score. In a tie the first wins, even if rounding leaves it an ulp behind."""
    best = core.reduce_max(scores, 1, keepdims=True)
    return core.argmax(scores >= core.minimum(best * (1 - _TIE), best * (1 + _TIE)), 1)


def _numbers(floats: Sequence[float], tensor: Array | None) -> Array:
    return np.array(floats if tensor is None else tensor, FLOAT64).ravel()


def _plus(scores: Value, base: Array) -> Value:
    check_length("base_values", base, 0, int(scores.shape[1]))
    return scores + core.constant(base, scores.dtype) if base.size else scores


def _target_count(n_targets: int | None, targets: Sequence[int]) -> int:
    count = max(targets, default=0) + 1 if n_targets is None else n_targets
    if count < 1:
        raise InvalidModelError(f"there must be at least one target, not {count}")
    return count


def _nan_is_true(flags: Sequence[int], count: int) -> Array:
    check_length("nodes_missing_value_tracks_true", flags, 0, count)
    return np.array(flags, bool) if flags else np.zeros(count, bool)


def _member_rows(values: Array | None, count: int) -> Array:
    """Turns `membership_values`, in which NaN ends each set, into a row for each set, padded with NaN."""
    flat = _numbers((), values)
    if flat.size and not np.isnan(flat[-1]):
        flat = np.append(flat, [np.nan])
    (ends,) = np.nonzero(np.isnan(flat))
    if len(ends) < count:
        raise InvalidModelError(f"membership_values has {len(ends)} sets, but {count} nodes need one")
    ends = ends[:count]
    starts = np.append([0], ends + 1)[:-1]
    offsets = np.arange((ends - starts).max(initial=0))
    return np.asarray(flat[np.minimum(starts[:, None] + offsets, ends[:, None])])


def _at_leaves(leaves: Array, targets: Array, weights: Array) -> Votes:
    """The votes that leaves cast. Some converters also give votes to branches, where they have no effect."""
    return Votes(leaves[leaves >= 0], targets[leaves >= 0], weights[leaves >= 0])


def _read_nodes(
    nodes: _NodeAttributes, vote_trees: Sequence[int], vote_nodes: Sequence[int]
) -> tuple[Forest, Array]:
    """The forest, and the leaf that casts each vote. A tree's root is its first node."""
    names = nodes.get("nodes_modes", ())
    for name in set(names):
        core.check_choice("a node's mode", name, _MODE_NUMBERS)
    modes = np.array([*map(_MODE_NUMBERS.get, names)], INT64)
    trees, ids = np.array(nodes.get("nodes_treeids", ()), INT64), nodes.get("nodes_nodeids", ())
    if_false, if_true = nodes.get("nodes_falsenodeids", ()), nodes.get("nodes_truenodeids", ())
    features = np.array(nodes.get("nodes_featureids", ()), INT64)
    thresholds = _numbers(nodes.get("nodes_values", ()), nodes.get("nodes_values_as_tensor"))
    check_parallel(
        nodes_modes=modes,
        nodes_treeids=trees,
        nodes_nodeids=ids,
        nodes_falsenodeids=if_false,
        nodes_truenodeids=if_true,
        nodes_featureids=features,
        nodes_values=thresholds,
    )
    if not names:
        raise InvalidModelError("the ensemble has no nodes")
    is_branch = modes != _LEAF
    numbers = np.argsort(np.argsort(~is_branch, kind="stable"))  # branches first
    known, first = np.unique(_keys(trees, ids), return_index=True)
    if len(known) < len(ids):
        raise InvalidModelError("two nodes of one tree have the same id")

    def locate(keys: Array) -> Array:
        at = np.searchsorted(known, keys).clip(max=len(known) - 1)
        if (missing := keys[known[at] != keys]).size:
            raise InvalidModelError(f"tree {missing[0] >> 32} has no node {missing[0] % 2**32}")
        return np.asarray(numbers[first[at]])

    forest = Forest(
        roots=numbers[np.unique(trees, return_index=True)[1]],
        features=as_indices("nodes_featureids", features[is_branch]),
        modes=modes[is_branch],
        thresholds=thresholds[is_branch],
        nan_is_true=_nan_is_true(nodes.get("nodes_missing_value_tracks_true", ()), len(modes))[is_branch],
        children=locate(_keys(trees[is_branch, None], np.array([if_false, if_true]).T[is_branch])),
        members=np.empty((0, 0)),
    )
    return forest, locate(_keys(vote_trees, vote_nodes)) - len(forest.modes)


def _keys(trees: Sequence[int] | Array, ids: Sequence[int] | Array) -> Array:
    """One integer for each pair of a tree's and a node's id."""
    high, low = as_indices("a list of tree ids", trees, 2**31), as_indices("a list of node ids", ids, 2**32)
    return np.asarray(high << 32 | low)
