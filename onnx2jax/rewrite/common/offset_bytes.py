"""Sees quantized integers, less their zero point, as the int8 numbers that a processor multiplies fastest."""

from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Broadcast, Value
from onnx2jax.core.dtypes import INT8, INT32, UINT8


class OffsetBytes(NamedTuple):
    """An int32 tensor as `codes + offset`. The offset has its rank, and size 1 where it is shared."""

    codes: Value
    offset: Value

    @property
    def zero(self) -> Value | None:
        """The code that stands for 0, or None unless it surely fits in int8 and is the same everywhere."""
        if self.offset.size != 1:
            return None
        low, high = core.value_range(code := -core.reshape(self.offset, ()))
        return core.convert(code, INT8) if low >= -128 and high <= 127 else None

    @property
    def is_symmetric(self) -> bool:
        known = core.precompute(self.offset).data
        return known is not None and not known.any()


def offset_bytes(x: Value, summed: tuple[int, ...]) -> OffsetBytes | None:
    """Reads `x` as int8 codes plus an offset that is constant along the axes `summed`, or returns None."""
    found = _split(x) if x.dtype == INT32 else None
    return found if found and all(found.offset.shape[axis] == 1 for axis in summed) else None


def _split(x: Value) -> OffsetBytes | None:
    ones = (1,) * x.rank
    match x:
        case Value(core.Convert(), (source,)) if source.dtype == INT8:
            return OffsetBytes(source, core.full(ones, 0, INT32))
        case Value(core.Convert(), (source,)) if source.dtype == UINT8:
            return OffsetBytes(core.bitcast(source ^ 128, INT8), core.full(ones, 128, INT32))
        case Value(core.Binary("sub"), (whole, zero)) if found := _split(whole):
            return OffsetBytes(found.codes, found.offset - _compact(zero))
        case Value(core.Transpose(perm), (source,)) if found := _split(source):
            return OffsetBytes(*(core.transpose(part, perm) for part in found))
        case Value(Broadcast() as op, (source,)) if found := _split(source):
            return OffsetBytes(core.apply(op, found.codes), _unrepeated(op, found.offset))
        case Value(core.Reshape(shape), (source,)) if (found := _split(source)) and found.offset.size == 1:
            return OffsetBytes(core.reshape(found.codes, shape), core.reshape(found.offset, ones))
        case Value(core.Select(), (keep, source, fill)) if _is_zero(fill) and (found := _split(source)):
            code = found.zero
            return None if code is None else OffsetBytes(core.where(keep, found.codes, code), found.offset)
    return None


def _compact(x: Value) -> Value:
    """`x` with size 1 along the axes where it is only repeated."""
    match x:
        case Value(Broadcast() as op, (source,)):
            return _unrepeated(op, _compact(source))
        case Value(core.Convert(dtype), (source,)):
            return core.convert(_compact(source), dtype)
    return x


def _unrepeated(op: Broadcast, x: Value) -> Value:
    """`x` with the rank that the broadcast `op` gives it, but with no element repeated."""
    sizes = dict(zip(op.axes, x.shape, strict=True))
    return core.apply(Broadcast(tuple(sizes.get(axis, 1) for axis in range(len(op.shape))), op.axes), x)


def _is_zero(x: Value) -> bool:
    return core.value_range(x) == (0, 0)
