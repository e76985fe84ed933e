"""GroupQueryAttention's caches, in which every entry of the batch has a length of its own."""

from dataclasses import dataclass, replace

from onnx2jax import core
from onnx2jax.core import Operand, ShapeError, Size, Undecided, Value
from onnx2jax.ops.dot_product import positions


@dataclass(frozen=True)
class Step:
    """How many tokens each entry has before and after the step, as [batch, 1, 1, 1].

    `written` is how many of the step's rows enter the cache. It may include padding.
    """

    before: Value
    after: Value
    written: Operand


@dataclass(frozen=True)
class Cache:
    """Row i of `visible` is token `first + i`. `present` is what the next step gets."""

    visible: Value
    first: Value
    present: Value


def present_length(total: Value, past: Size, new: Size) -> Size:
    """max(total, past): a cache grows unless it is a buffer with room to spare.

    When a transformation hides `total`, the past is taken to be such a buffer if the step could fit.
    """
    if total.data is not None:
        return core.max_size(core.read_size(total), past)
    try:
        length = core.try_read(core.maximum(total, past))
    except Undecided:
        return core.unknown_size()
    if length is not None:
        return int(length.item())
    return past if new <= past else past + new


def _append(past: Value, new: Value, step: Step, length: Size) -> Value:
    """`length` rows: those of `past` that are in use, those of `new`, then zeros."""
    (batch, heads, count, size), dtype = new.shape, step.before.dtype
    core.check_shape("the past key or value", past, (batch, heads, *past.shape[2:3], size))
    kept = core.where(positions(past.shape[2], 2, dtype) < step.before, past, 0)
    at = positions(count, 2, dtype)
    rows = core.reshape(core.where(at < step.written, step.before + at, length), (batch, count))
    return core.scatter(core.pad_axis(kept, 2, 0, length - past.shape[2]), [rows], new, 2, batch=1)


def full_cache(past: Value, new: Value, step: Step, length: Size) -> Cache:
    """Every token so far. An entry that claims tokens the cache cannot hold becomes NaN."""
    fits = (step.before <= past.shape[2]) & (step.after <= length)
    present = core.where(fits, _append(past, new, step, length), float("nan"))
    return Cache(present, core.full(step.before.shape, 0, step.before.dtype), present)


def sliding_cache(past: Value, new: Value, step: Step, window: int) -> Cache:
    """The latest tokens. Whenever the buffer is full, it drops all but the last `window - 1`."""
    capacity = past.shape[2]
    if core.at_most(window, capacity) is False:
        raise ShapeError(f"a window of {window} tokens does not fit in the cache {past}")
    dropped = capacity - window + 1
    old_first, first = (
        (core.maximum(count - capacity, 0) + (dropped - 1)) / dropped * dropped
        for count in (step.before, step.after)
    )
    staged = _append(past, new, replace(step, before=step.before - old_first), capacity + new.shape[2])
    rows = core.minimum(first - old_first + positions(capacity, 2, first.dtype), staged.shape[2] - 1)
    present = core.gather(staged, [core.reshape(rows, (new.shape[0], capacity))], 2, batch=1)
    return Cache(staged, old_first, present)
