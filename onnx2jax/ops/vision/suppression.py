"""Non-maximum suppression."""

import math
from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Size, Value, dtypes
from onnx2jax.core.dtypes import INT64
from onnx2jax.ops.operands import scalar
from onnx2jax.ops.registry import Static, operator
from onnx2jax.ops.tensors.selection import unravel

_RULED_OUT = -math.inf  # the score of a box that was taken, suppressed, or never a candidate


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
    """For each image and class in turn, a loop takes the best box left and rules out its neighbours.

    The work is one pass over the boxes for each class, and one for each box that is kept.
    """
    core.check_choice("center_point_box", center_point_box, (0, 1))
    core.check_rank("scores", scores, 3)
    images, classes, total = scores.shape
    core.check_shape("boxes", boxes, (images, total, 4))
    limit = _optional("max_output_boxes_per_class", max_per_class, 0, INT64)
    threshold = _optional("iou_threshold", iou_threshold, 0, boxes.dtype)
    lists = images * classes
    capacity = lists * _most_per_class(limit, total)
    if capacity == 0:
        return core.full((0, 3), 0, INT64)
    edges = _edges(core.stop_gradient(boxes), bool(center_point_box))
    candidates = core.reshape(_candidates(core.stop_gradient(scores), score_threshold), (lists, total))

    def search(kept: Value, before: Value, row: Value, index: Value) -> Sequence[Value]:
        image = core.gather(edges, [index / classes], in_range=True)

        def state(kept: Value, count: Value, left: Value) -> list[Value]:
            return [(count - before < limit) & (core.reduce_max(left) > _RULED_OUT), kept, count, left]

        def take_best(_: Value, kept: Value, count: Value, left: Value) -> list[Value]:
            best = core.argmax(left, 0)
            is_out = _overlaps(image, best, threshold) | core.equal(core.iota(total), best)
            kept = core.dynamic_update(kept, 0, count, (index * total + best)[None])
            return state(kept, count + 1, core.where(is_out, _RULED_OUT, left))

        return core.while_loop(take_best, state(kept, before, row))[1:3]

    start = [core.full([capacity], 0, INT64), core.constant(0, INT64)]
    kept, count = core.scan(search, start, [candidates, core.iota(lists)], lists)
    return core.stack(unravel(core.narrow(kept, 0, 0, core.read_size(count)), scores.shape), 1)


def _optional(name: str, x: Value | None, default: int, dtype: dtypes.DType) -> Value:
    return core.constant(default, dtype) if x is None or x.size == 0 else scalar(name, x)


def _most_per_class(limit: Value, total: Size) -> Size:
    return total if limit.data is None else core.min_size(core.max_size(core.read_size(limit), 0), total)


def _candidates(scores: Value, threshold: Value | None) -> Value:
    if threshold is not None and threshold.size != 0:
        return core.where(scores > scalar("score_threshold", threshold), scores, _RULED_OUT)
    lowest = dtypes.finite_range(dtypes.FLOAT32)[0]
    return core.where(scores > lowest, scores, lowest)  # with no threshold, even -inf and NaN compete


def _edges(boxes: Value, is_centred: bool) -> Value:
    """[image, 4, box]: the two lower edges, then the two upper ones."""
    first, second = core.split(core.transpose(boxes, (0, 2, 1)), (2, 2), 1)
    if is_centred:
        return core.concat([first - second / 2, first + second / 2], 1)
    return core.concat([core.minimum(first, second), core.maximum(first, second)], 1)


def _overlaps(edges: Value, chosen: Value, threshold: Value) -> Value:
    """Whether each box's intersection over union with the chosen one exceeds the threshold."""
    one = core.dynamic_slice(edges, 1, chosen, 1)
    common = _area(core.maximum(edges[:2], one[:2]), core.minimum(edges[2:], one[2:]))
    union = _area(edges[:2], edges[2:]) + _area(one[:2], one[2:]) - common
    return (common > 0) & (common / union > threshold)


def _area(low: Value, high: Value) -> Value:
    sides = core.maximum(high - low, 0)
    return sides[0] * sides[1]
