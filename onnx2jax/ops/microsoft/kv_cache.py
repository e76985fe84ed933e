"""GroupQueryAttention's caches, in which every entry of the batch has a length of its own."""

from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import DynamicShapeError, Operand, ShapeError, Size, Undecided, Value
from onnx2jax.ops.attention.dot_product import positions
from onnx2jax.ops.operands import fit_axis


@dataclass(frozen=True)
class Step:
    """How many tokens each entry has before and after the step, as [batch, 1, 1, 1].

    `written` is how many of the step's rows enter the cache. It may include padding.
    """

    before: Value
    after: Value
    written: Operand


@dataclass(frozen=True)
class KeysOrValues:
    """The keys, or the values, of one step: those that it attends to, and those that it hands on.

    Row i of `visible` is token `first + i`. `present` is the cache that the next step gets.
    """

    visible: Value
    first: Value
    present: Value


def present_length(
    total: Value, past: Size, new: Size, *, longest: Value | None, bias: Value | None, needed: bool
) -> Size:
    """The length of the present cache, max(total, past): a cache grows unless it is a buffer with room.

    When a transformation hides `total`, the sizes, the `bias` or the `longest` entry's length may tell it.
    If nothing does, that is an error, unless the present cache is not `needed` and so may be too long.
    """
    if total.data is not None:
        return core.max_size(core.read_size(total), past)
    length = core.maximum(total, past)
    try:
        if (known := core.try_read(length)) is not None:
            return int(known.item())
        if not needed:
            return past + new
        size = (
            _hidden_length(total, past, new, longest) if bias is None else core.max_size(bias.shape[3], past)
        )
    except Undecided:
        size = core.unknown_size(length)
        core.require(past + new - size)
        return size
    if size is not None:
        core.assume(core.equal(length, size))
        return size
    try:
        return int(core.read(length).item())
    except DynamicShapeError as error:
        raise DynamicShapeError(
            f"total_sequence_length decides whether the cache grows, so {error}. "
            f"For a buffer that keeps its size, the total can be fixed at that size, {past}"
        ) from None


def _hidden_length(total: Value, past: Size, new: Size, longest: Value | None) -> Size | None:
    """The present cache's length for every valid value of a traced `total`, or None if that varies.

    A total is valid if it fits in the past cache, or counts exactly the past and the new tokens.
    """
    if new == 0 or core.at_most(past + 1, new):
        return past + new
    if longest is not None and (grows := core.try_read(longest > past)) is not None:
        return past + new if grows else past
    width = _counted_width(total)
    return past if width is not None and core.at_most(width, past) else None


def _counted_width(total: Value) -> Size | None:
    """If `total` counts the ones in a mask, the number of elements that it counts them among."""
    while isinstance(total.op, core.Reshape | core.Convert | core.Slice | core.Gather | core.Reduce):
        (x, *_), op = total.inputs, total.op
        if isinstance(op, core.Reduce) and op.name != "max":
            return core.product(x.shape[axis] for axis in op.axes) if op.name == "sum" else None
        total = x
    return None


def _in_use(past: Value, count: Value, length: Size) -> Value:
    """The first `count` rows of `past`, followed by zeros up to `length` rows."""
    return core.where(positions(length, 2, count.dtype) < count, fit_axis(past, 2, length), 0)


def _write(buffer: Value, new: Value, start: Value, written: Operand) -> Value:
    at = positions(new.shape[2], 2, start.dtype)
    rows = core.where(at < written, start + at, buffer.shape[2])
    return core.scatter(buffer, [core.squeeze(rows, (1, 3))], new, 2, batch=1)


def _is_always(counts: Value, size: Size) -> bool:
    return counts.data is not None and all(count == size for count in counts.data.flat)


def checked_step(step: Step, past: Size, length: Size) -> Step:
    """The step, with checks that each entry's tokens fit in the past cache and in the present one."""
    problem = f"seqlens_k + 1 is {{}}, but must be from 1 to the present cache's length, {length}"
    after = core.check_range(step.after, 0 if isinstance(step.written, Value) else 1, length + 1, problem)
    problem = f"seqlens_k counts {{}} earlier tokens, but the past cache has {past}"
    return Step(core.check_range(step.before, 0, past + 1, problem), after, step.written)


def full_cache(past: Value, new: Value, step: Step, length: Size) -> KeysOrValues:
    """Updates a cache that keeps every token."""
    if core.exceeds(new.shape[2], length):
        raise ShapeError(f"total_sequence_length must count the {new.shape[2]} new tokens")
    if (
        _is_always(step.before, past.shape[2])
        and _is_always(step.after, length)
        and length == past.shape[2] + new.shape[2]
    ):
        present = core.concat([past, new], 2)
    elif past.shape[2] == 0 and length == new.shape[2]:
        present = new
    else:
        present = _write(_in_use(past, step.before, length), new, step.before, step.written)
    return KeysOrValues(present, core.full(step.before.shape, 0, step.before.dtype), present)


def sliding_cache(past: Value, new: Value, step: Step, window: int) -> KeysOrValues:
    """Updates a cache of the latest tokens. Whenever it is full, it drops all but the last `window - 1`."""
    capacity = past.shape[2]
    if core.exceeds(window, capacity):
        raise ShapeError(f"a window of {window} tokens does not fit in the cache {past}")
    dropped = capacity - window + 1
    old_first, first = (
        (core.maximum(count - capacity, 0) + (dropped - 1)) / dropped * dropped
        for count in (step.before, step.after)
    )
    resident = step.before - old_first
    staged = _write(_in_use(past, resident, capacity + new.shape[2]), new, resident, step.written)
    rows = core.minimum(first - old_first + positions(capacity, 2, first.dtype), staged.shape[2] - 1)
    present = core.gather(staged, [core.squeeze(rows, (1, 3))], 2, batch=1)
    return KeysOrValues(staged, old_first, present)
