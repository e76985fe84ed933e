"""Operators that make a tensor from a pattern of positions."""

import math

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Undecided, Value, dtypes
from onnx2jax.ops.attributes import stash_dtype
from onnx2jax.ops.operands import scalar, zero
from onnx2jax.ops.registry import MICROSOFT, Count, Sizes, Static, operator


@operator("ConstantOfShape", since=9)
def constant_of_shape(shape: Sizes, *, value: dtypes.Array | None = None) -> Value:
    if value is None:
        return core.full(shape, 0, dtypes.FLOAT32)
    if value.size != 1:
        raise InvalidModelError(f"value has {value.size} elements, but must have one")
    return core.broadcast_to(core.constant(value.reshape(())), shape)


@operator("Range", since=11)
def arange(start: Static, limit: Static, delta: Static, *, stash_type: int = 1) -> Value:
    dtype = core.common_dtype("Range", start.type, limit.type, delta.type)
    start, limit, delta = scalar("start", start), scalar("limit", limit), scalar("delta", delta)
    count = (_float_count if dtypes.is_float(dtype) else _integer_count)(start, limit, delta)
    if dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
        start, delta = (core.convert(x, stash_dtype(stash_type)) for x in (start, delta))
    result = core.iota(count, start.dtype)
    if delta.data is None or delta.data != 1:
        result = result * delta
    if start.data is None or start.data != 0:
        result = result + start
    return core.convert(result, dtype)


def _integer_count(start: Value, limit: Value, delta: Value) -> Size:
    span = core.difference(limit, start)
    if span is not None and delta.data is not None:
        step = core.read_size(delta)
        if step != 0:
            count = core.ceil_div(span, step) if step >= 0 else core.ceil_div(-span, -step)
            return core.max_size(count, 0)
    else:
        start, limit, delta = (core.convert(x, dtypes.INT64) for x in (start, limit, delta))
        steps = (limit - start + delta - core.unary("sign", delta)) / delta
        count = core.read_size(core.where(core.equal(delta, 0), -1, core.maximum(steps, 0)))
        if count != -1:
            return count
    raise ShapeError("a range cannot have a delta of 0")


def _float_count(*operands: Value) -> Size:
    """The length of a float range.

    It is counted in float64 whatever JAX's setting, since rounding could add or drop an element.
    """
    integers = [x for x in map(_as_integer, operands) if x is not None]
    if len(integers) == len(operands):
        return _integer_count(*integers)
    try:
        start, limit, delta = (float(core.read(x)) for x in operands)
    except Undecided:
        return core.unknown_size() if core.guide.get() is None else _count_in_program(*operands)
    if delta == 0 or not math.isfinite((limit - start) / delta):
        raise ShapeError(f"the range from {start} to {limit} by {delta} has no end")
    return max(math.ceil((limit - start) / delta), 0)


def _count_in_program(*operands: Value) -> Size:
    """The length of a float range as a bounded size, which the program computes.

    The program may have only float32, so it claims that rounding cannot change the count.
    """
    start, limit, delta = (core.convert(core.rounded(x), dtypes.FLOAT32) for x in operands)
    steps, ends = (limit - start) / delta, core.stack([start, limit, delta])
    is_exact = _are_whole(ends) | _are_whole(ends * 1024)  # scaled, halves and quarters are whole too
    slack = (abs(start) + abs(limit)) / abs(delta) * 2**-21
    core.assume((is_exact & core.not_equal(delta, 0)) | (abs(steps - core.unary("round", steps)) > slack))
    return core.unknown_size(core.convert(core.maximum(core.ceil(steps), 0), dtypes.INT64))


def _are_whole(x: Value) -> Value:
    """Whether all elements are small whole numbers.

    They must be so small that float32 cannot round a quotient of their differences to a whole number.
    """
    return core.reduce_min(core.equal(core.floor(x), x) & (abs(x) < 2**22))


def _as_integer(x: Value) -> Value | None:
    """A float scalar as an int64, if it is a known whole number or a symbolic size that was cast."""
    if x.data is not None and not core.holds_dims(x):
        number = float(x.data)
        return core.constant(number, dtypes.INT64) if number.is_integer() and abs(number) < 2**53 else None
    while isinstance(x.op, core.Reshape):
        x = x.node.inputs[0]
    if isinstance(x.op, core.Convert) and x.dtype.itemsize >= 4 and core.holds_dims(x.node.inputs[0]):
        return core.convert(core.reshape(x.node.inputs[0], ()), dtypes.INT64)
    return None


def _diagonals(rows: Size, columns: Size) -> Value:
    """For each element of a matrix, how far above the main diagonal it lies."""
    return core.iota(columns) - core.iota(rows)[:, None]


@operator("EyeLike", since=9)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> Value:
    core.check_rank("the input", x, 2)
    ones = core.equal(_diagonals(*x.shape), k)
    return core.convert(ones, x.dtype if dtype is None else dtypes.from_onnx(dtype))


@operator("Trilu", since=14)
@operator("Trilu", domain=MICROSOFT)
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise ShapeError(f"the input is {x}, but must have rank 2 or more")
    diagonals, edge = _diagonals(*x.shape[-2:]), 0 if k is None else scalar("k", k)
    return core.where(diagonals >= edge if upper else diagonals <= edge, x, zero(x.dtype))


@operator("OneHot", since=11)
def one_hot(indices: Value, depth: Count, values: Value, *, axis: int = -1) -> Value:
    indices = core.convert(indices, dtypes.INT64)
    return one_hot_9(
        core.where(indices < 0, core.minimum(indices, -1) + depth, indices), depth, values, axis=axis
    )


@operator("OneHot", since=9)
def one_hot_9(indices: Value, depth: Count, values: Value, *, axis: int = -1) -> Value:
    """Before opset 11, a negative index selects nothing."""
    core.check_shape("values", values, (2,))
    hot = core.one_hot(core.convert(indices, dtypes.INT64), depth, axis, dtypes.BOOL)
    return core.where(hot, values[1], values[0])
