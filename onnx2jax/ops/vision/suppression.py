"""Non-maximum suppression.

A class is searched in rounds. A round sorts only the best candidates left, its shortlist, and picks
among those. The shortlist is longer than the limit, so one round is usually enough. If it is not, the
picked boxes rule out their neighbours among all boxes before the next round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from onnx2jax import core
from onnx2jax.core import Size, Value, dtypes
from onnx2jax.core.dtypes import FLOAT32, INT32, INT64
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.registry import Static, operator
from onnx2jax.ops.tensors.selection import unravel

_RULED_OUT = -math.inf  # the score of a box that was picked or suppressed
_ROW = 32  # a shortlist is reduced as rows of this length, because XLA splits longer ones into slow windows
_MOST_ROWS = 16  # every pick is a pass over the shortlist, so it stays short even without a limit


@dataclass(frozen=True)
class _Rules:
    limit: Value  # the most boxes of one class
    overlap: Value  # a box is suppressed if its intersection over union with a pick is greater than this
    floor: Value  # a box is a candidate if its score is greater than this
    length: Size  # how many boxes a shortlist holds


@operator("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_per_class: Static | None = None,
    iou_threshold: Static | None = None,
    score_threshold: Static | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    """Searches each image and class in loops, which carry a buffer of positions in `scores`, and a count."""
    core.check_choice("center_point_box", center_point_box, (0, 1))
    core.check_rank("scores", scores, 3)
    images, classes, total = scores.shape
    core.check_shape("boxes", boxes, (images, total, 4))
    limit = _optional("max_output_boxes_per_class", max_per_class, 0, INT64)
    overlap = _optional("iou_threshold", iou_threshold, 0, boxes.dtype)
    is_fraction = (overlap >= 0) & (overlap <= 1)
    overlap = core.check(overlap, is_fraction, "iou_threshold is {}, but must be from 0 to 1")
    most = _most_per_class(limit, total)
    capacity = images * classes * most
    if capacity == 0:
        return core.full((0, 3), 0, INT64)
    scores, floor = _with_floor(core.stop_gradient(scores), score_threshold)
    counter = INT64 if core.at_most(2**31, scores.size) else INT32
    rules = _Rules(
        core.convert(core.clip(limit, 0, total), counter), overlap, floor, _shortlist_length(most, total)
    )
    edges = _edges(core.stop_gradient(boxes), bool(center_point_box))
    start = [core.full([capacity], 0, counter), core.constant(0, counter)]
    each = [core.iota(images, counter), scores, *edges]
    kept, count = core.scan(partial(_search_image, rules), start, each, images)
    kept = core.convert(core.narrow(kept, 0, 0, core.read_size(count)), INT64)
    return core.stack(unravel(kept, scores.shape), 1)


def _optional(name: str, x: Value | None, default: int, dtype: dtypes.DType) -> Value:
    return core.constant(default, dtype) if x is None or x.size == 0 else scalar(name, x)


def _most_per_class(limit: Value, total: Size) -> Size:
    return total if limit.data is None else core.min_size(core.max_size(core.read_size(limit), 0), total)


def _shortlist_length(most: Size, total: Size) -> Size:
    """The length of a shortlist: 1.5 times the limit, to allow for suppressed boxes, in whole rows."""
    return _ROW * core.min_size(core.ceil_div(core.min_size(most + most // 2, total), _ROW), _MOST_ROWS)


def _with_floor(scores: Value, threshold: Value | None) -> tuple[Value, Value]:
    """The scores, and the number that a box's score must exceed for it to be a candidate."""
    if threshold is not None and threshold.size != 0:
        return scores, scalar("score_threshold", threshold)
    lowest = dtypes.finite_range(FLOAT32)[0]  # with no threshold, even -inf and NaN compete
    return core.where(scores > lowest, scores, lowest), core.constant(_RULED_OUT, scores.dtype)


def _edges(boxes: Value, is_centred: bool) -> list[Value]:
    """The boxes' two lower edges, then their two upper ones, each as [image, box]."""
    values = core.unstack(boxes, 2)
    pairs = list(zip(values[:2], values[2:], strict=True))
    if is_centred:
        return [*(mid - size / 2 for mid, size in pairs), *(mid + size / 2 for mid, size in pairs)]
    return [*(core.minimum(*pair) for pair in pairs), *(core.maximum(*pair) for pair in pairs)]


def _search_image(
    rules: _Rules, kept: Value, count: Value, image: Value, scores: Value, *edges: Value
) -> Sequence[Value]:
    """Appends an image's picks. It visits only the classes that may have a candidate, usually few."""
    classes, total = scores.shape
    is_empty = core.reduce_max(scores, 1) <= rules.floor  # a NaN hides the others, so its class is visited
    (labels,) = core.sort([core.where(is_empty, classes, core.iota(classes, count.dtype))], 0)
    labels = core.pad_axis(labels, 0, 0, 1, classes)

    def visit(_: Value, turn: Value, kept: Value, count: Value) -> list[Value]:
        label = _at(labels, turn)
        found = _search_class(
            rules, kept, count, (image * classes + label) * total, _at(scores, label), edges
        )
        return [_at(labels, turn + 1) < classes, turn + 1, *found]

    return core.while_loop(visit, [labels[0] < classes, core.constant(0, count.dtype), kept, count])[2:]


def _search_class(
    rules: _Rules, kept: Value, before: Value, origin: Value, scores: Value, edges: Sequence[Value]
) -> Sequence[Value]:
    """Appends a class's picks from slot `before` on. `origin` is the position of its first score."""

    def pick(kept: Value, count: Value, left: Value) -> list[Value]:
        best, is_candidate = _shortlist(rules, left)
        room = rules.limit - (count - before)
        near = [_at(edge, best) for edge in edges]
        kept, after = _pick_in_order(
            rules, kept, count, room, origin + core.convert(best, origin.dtype), is_candidate, near
        )
        return [(after - count < room) & is_candidate[-1], kept, after]

    def next_round(_: Value, kept: Value, count: Value, swept: Value, left: Value) -> list[Value]:
        def sweep(_: Value, slot: Value, left: Value) -> list[Value]:
            is_out = _rules_out(edges, _at(kept, slot) - origin, rules.overlap)
            return [slot + 1 < count, slot + 1, core.where(is_out, _RULED_OUT, left)]

        left = core.while_loop(sweep, [swept < count, swept, left])[2]
        return [*pick(kept, count, left), count, left]

    if core.at_most(scores.size, rules.length):  # a second round is known to be needless
        return pick(kept, before, scores)[1:]
    return core.while_loop(next_round, [core.constant(True), kept, before, before, scores])[1:3]


def _shortlist(rules: _Rules, scores: Value) -> tuple[Value, Value]:
    """The indices of the best scores in order, and whether each belongs to a candidate."""
    taken = core.min_size(rules.length, scores.size)
    best = core.top_k(core.where(scores > rules.floor, scores, _RULED_OUT), taken)[1]
    best = core.pad_axis(best, 0, 0, rules.length - taken)
    return best, (_at(scores, best) > rules.floor) & (core.iota(rules.length) < taken)


def _pick_in_order(
    rules: _Rules,
    kept: Value,
    before: Value,
    room: Value,
    positions: Value,
    is_candidate: Value,
    edges: Sequence[Value],
) -> Sequence[Value]:
    """Appends the first box of a shortlist that is not ruled out, again and again, up to `room` times."""

    def state(kept: Value, count: Value, ranks: Value, first: Value) -> list[Value]:
        return [(first < rules.length) & (count - before < room), kept, count, ranks, first]

    def take(_: Value, kept: Value, count: Value, ranks: Value, first: Value) -> list[Value]:
        kept = core.dynamic_update(kept, 0, count, _at(positions, first)[None])
        is_out = core.reshape(_rules_out(edges, first, rules.overlap), ranks.shape)
        ranks = core.where(is_out, rules.length, ranks)
        return state(kept, count + 1, ranks, core.reduce_min(ranks))

    ranks = core.reshape(core.where(is_candidate, core.iota(rules.length, INT32), rules.length), (-1, _ROW))
    return core.while_loop(take, state(kept, before, ranks, ranks[0, 0]))[1:3]


def _rules_out(edges: Sequence[Value], chosen: Value, overlap: Value) -> Value:
    """Whether each box is the chosen one, or has more than `overlap` of their union in common with it."""
    one = [_at(edge, chosen) for edge in edges]
    # `maximum` and `minimum` take several instructions to pass on a NaN, which the union does anyway.
    low = [core.where(a > b, a, b) for a, b in zip(edges[:2], one[:2], strict=True)]
    high = [core.where(a < b, a, b) for a, b in zip(edges[2:], one[2:], strict=True)]
    common = _area([*low, *high])
    union = _area(edges) + _area(one) - common
    return ((common > 0) & (common / union > overlap)) | core.equal(
        core.iota(common.size, chosen.dtype), chosen
    )


def _area(edges: Sequence[Value]) -> Value:
    """The area of each box. A NaN edge gives NaN, so that such a box neither suppresses nor is suppressed."""
    height, width = edges[2] - edges[0], edges[3] - edges[1]
    return core.where((height < 0) | (width < 0), 0, height * width)


def _at(x: Value, index: Value) -> Value:
    return core.gather(x, [index], in_range=True)
