"""Finding the leaf that each row reaches in each tree. All rows descend all trees at once, level by level.

A step knows one test, `column <= threshold`. The other orderings become it by negating the feature
or swapping the children, and NaN is sent the right way by a column in which it is -inf. Thresholds are
never nudged to turn < into <=, because the nudge would be lost when float64 runs as float32.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.core.dtypes import INT32, Array, DType

# Numbered as TreeEnsemble numbers them.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))

_MAX_UNROLLED = 32  # levels. XLA on CPU may run a loop of gathers on one core.


@dataclass(frozen=True, eq=False)
class Forest:
    """The branches of all trees, as arrays with an element for each branch.

    A node is a branch's index, or the number of branches plus a leaf's. It may have several parents.
    """

    roots: Array
    features: Array
    modes: Array
    thresholds: Array
    nan_is_true: Array
    children: Array  # [branch, 2]: if false, if true
    members: Array  # a row for each MEMBER branch, padded with NaN


def reach_leaves(x: Value, forest: Forest) -> tuple[Value, Array]:
    """The slot at which each tree leaves each row, as [trees, rows], and the leaf in each slot (or -1).

    Slots 2i and 2i + 1 hold copies of the children of branch i, so that a step is an addition.
    The roots come after those. A leaf's test always fails, and leads back to its own slot.
    """
    count, depth = len(forest.features), _depth(forest)
    swapped = np.isin(forest.modes, (LT, GT, NEQ))
    negated = np.isin(forest.modes, (LT, GTE))
    nan_passes = forest.nan_is_true != swapped
    nodes = np.append(np.where(swapped[:, None], forest.children[:, ::-1], forest.children), forest.roots)
    branch = np.minimum(nodes, count)  # all leaves share one more entry

    table, columns = _columns(x, forest.features, negated, nan_passes & (forest.modes < EQ))
    first_slots = np.where(nodes < count, 2 * nodes, np.arange(len(nodes)))
    links = _pair_table(first_slots, columns[branch])
    limits = _round_down(np.where(negated, -forest.thresholds, forest.thresholds), x.dtype)
    thresholds = core.constant(np.pad(limits, (0, 1))[branch], x.dtype)
    with_sets = _set_tests(forest, nan_passes, branch, x.dtype)
    rows = core.iota(x.shape[0], INT32)

    def descend(slot: Value) -> Value:
        first, column = links(slot)
        feature = core.gather(table, [column, rows], in_range=True)
        passes = with_sets(slot, feature, feature <= _at(thresholds, slot))
        return first + core.convert(passes, INT32)

    roots = core.iota(len(forest.roots), INT32)[:, None] + 2 * count
    slots = core.broadcast_to(roots, (len(forest.roots), x.shape[0]))
    if depth > _MAX_UNROLLED:
        (slots,) = core.scan(lambda slot: [descend(slot)], [slots], [], depth)
    else:
        for _ in range(depth):
            slots = core.stored(descend(slots))
    return slots, np.maximum(nodes - count, -1)


def _at(table: Value, index: Value) -> Value:
    return core.gather(table, [index], in_range=True)


def _depth(forest: Forest) -> int:
    """The most branches on any path, found by peeling off those that have no parent left."""
    count = len(forest.features)
    parents = np.bincount(forest.children[forest.children < count], minlength=count)
    (level,), depth = np.nonzero(parents == 0), 0
    while level.size:
        children = forest.children[level]
        below, edges = np.unique(children[children < count], return_counts=True)
        parents[below] -= edges
        level, depth = below[parents[below] == 0], depth + 1
    if parents.any():
        raise InvalidModelError("the nodes of a tree form a cycle")
    return depth


def _columns(x: Value, features: Array, negated: Array, nan_passes: Array) -> tuple[Value, Array]:
    """The forms of the features that branches test, as [columns, rows], and each branch's column.

    The last column is for leaves. It holds ones, and their threshold is 0.
    """
    forms, columns = np.unique(np.stack([features, negated, nan_passes], 1), axis=0, return_inverse=True)
    table = _at(core.transpose(x, (1, 0)), core.constant(forms[:, 0], INT32))
    if negated.any():
        table = core.where(core.constant(forms[:, 1:2] > 0), -table, table)
    if nan_passes.any():
        table = core.where(core.constant(forms[:, 2:3] > 0) & core.is_nan(table), -np.inf, table)
    return core.pad_axis(table, 0, 0, 1, 1), np.append(columns, [len(forms)])


def _pair_table(high: Array, low: Array) -> Callable[[Value], tuple[Value, Value]]:
    """Looks up two numbers by slot, with one gather if they fit in an int32 together."""
    bits = int(low.max(initial=0)).bit_length()
    if int(high.max(initial=0)).bit_length() + bits > 31:
        highs, lows = core.constant(high, INT32), core.constant(low, INT32)
        return lambda slot: (_at(highs, slot), _at(lows, slot))
    packed = core.constant(high << bits | low, INT32)

    def unpack(slot: Value) -> tuple[Value, Value]:
        both = _at(packed, slot)
        return core.binary("shift_right", both, bits), both & (2**bits - 1)

    return unpack


def _round_down(thresholds: Array, dtype: DType) -> Array:
    """Rounds thresholds to `dtype` so that they split its numbers just as the given ones do."""
    with np.errstate(over="ignore"):
        nearest = thresholds.astype(dtype)
        rounded = np.where(nearest > thresholds, np.nextafter(nearest, -np.inf), nearest)
    tiny = np.finfo(dtype).tiny  # XLA reads anything smaller as 0
    return np.where(rounded < 0, np.minimum(rounded, -tiny), rounded)


def _set_tests(
    forest: Forest, nan_passes: Array, branch: Array, dtype: DType
) -> Callable[[Value, Value, Value], Value]:
    """A function that corrects the outcomes at slots that test for equality or membership."""
    (tests,) = np.nonzero(forest.modes >= EQ)
    if not tests.size:
        return lambda slot, feature, passes: passes
    is_set = forest.modes[tests] == MEMBER
    members = np.full((len(tests), max(forest.members.shape[1], 1)), np.nan)
    members[~is_set, 0] = forest.thresholds[tests[~is_set]]
    members[is_set, : forest.members.shape[1]] = forest.members
    members[_round_down(members, dtype) != members] = np.nan  # no input can equal these
    numbers = np.full(len(forest.modes) + 1, -1)
    numbers[tests] = np.arange(len(tests))

    def correct(slot: Value, feature: Value, passes: Value) -> Value:
        number = _at(core.constant(numbers[branch], INT32), slot)
        test = core.maximum(number, 0)
        found = core.reduce_max(core.equal(_at(core.constant(members, dtype), test), feature[..., None]), -1)
        found |= core.is_nan(feature) & _at(core.constant(nan_passes[tests]), test)
        return core.where(number < 0, passes, found)

    return correct
