"""Pack and Unpack: small codes stored densely in words, least significant bit first."""

import math
from dataclasses import dataclass

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes
from onnx2jax.core.dtypes import INT32, UINT8, UINT32, DType
from onnx2jax.ops.operands import fit_axis
from onnx2jax.ops.registry import Count, operator


@dataclass(frozen=True)
class _Grouping:
    """How codes are packed: each `size` of them are the digits of one number in base `radix`."""

    radix: int
    size: int

    @property
    def width(self) -> int:
        """The number of bits that one group takes."""
        return int(self.radix**self.size - 1).bit_length()

    @property
    def is_binary(self) -> bool:
        """Whether each code has bits of its own."""
        return self.radix.bit_count() == 1

    def words(self, count: Size, word: int) -> Size:
        return core.ceil_div(core.ceil_div(count, self.size) * self.width, word)


def _grouping(bits: int | None, radix: int | None, group_size: int | None) -> _Grouping:
    if bits is not None and radix is None and group_size is None:
        core.check_choice("bits", bits, range(1, 9))
        return _Grouping(2**bits, 1)
    if bits is not None or radix is None or group_size is None:
        raise InvalidModelError("give either bits, or both radix and group_size")
    if not (2 <= radix <= 256 and 1 <= group_size < 63 and radix**group_size < 2**63):
        raise InvalidModelError(
            f"radix is {radix} and group_size is {group_size}, but the radix must be from 2 to 256, "
            "and a group must have at least one code and fewer than 2**63 values"
        )
    return _Grouping(radix, group_size)


@operator("Pack", since=29)
def pack(
    x: Value,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    output_type: int = 2,
    radix: int | None = None,
) -> Value:
    grouping, dtype = _grouping(bits, radix, group_size), dtypes.from_onnx(output_type)
    core.check_choice("output_type", dtype.name, ("uint8", "uint32"))
    word, rows = dtypes.bit_width(dtype), core.moveaxis(x, axis, -1)
    words = grouping.words(rows.shape[-1], word)
    if not grouping.is_binary:
        groups = _runs(rows, core.ceil_div(rows.shape[-1], grouping.size), grouping.size)
        rows = _merge_runs(_change_base(groups, grouping.radix, 2, grouping.width))
    bits = grouping.width // grouping.size if grouping.is_binary else 1
    return core.moveaxis(regroup_bits(rows, bits, word, words, dtype), -1, axis)


@operator("Unpack", since=29)
def unpack(
    x: Value,
    count: Count,
    *,
    axis: int = -1,
    bits: int | None = None,
    group_size: int | None = None,
    radix: int | None = None,
) -> Value:
    grouping = _grouping(bits, radix, group_size)
    if x.dtype not in (UINT8, UINT32):
        raise ShapeError(f"the words are {x}, but must be uint8 or uint32")
    word, rows = dtypes.bit_width(x.dtype), core.moveaxis(x, axis, -1)
    words = grouping.words(count, word)
    if core.exceeds(0, count) or core.differ(rows.shape[-1], words):
        raise ShapeError(f"axis {axis} of {x} does not hold {count} codes, which take {words} words")
    if grouping.is_binary:
        return core.moveaxis(regroup_bits(rows, word, grouping.width // grouping.size, count), -1, axis)
    groups = core.ceil_div(count, grouping.size)
    binary = _runs(regroup_bits(rows, word, 1, groups * grouping.width), groups, grouping.width)
    codes = _merge_runs(_change_base(binary, 2, grouping.radix, grouping.size))
    return core.moveaxis(core.narrow(codes, -1, 0, count), -1, axis)


def regroup_bits(x: Value, old: int, new: int, count: Size, dtype: DType = UINT8) -> Value:
    """Reads the last axis as a stream of fields of `old` bits, and cuts it into `count` fields of `new`."""
    unit = math.gcd(old, new)
    pieces = core.binary("shift_right", x[..., None], core.constant(range(0, old, unit), x.dtype))
    pieces = _runs(core.convert(_merge_runs(pieces & (2**unit - 1)), dtype), count, new // unit)
    if new == unit:
        return pieces[..., 0]
    return core.reduce_sum(core.binary("shift_left", pieces, core.constant(range(0, new, unit), dtype)), -1)


def _runs(x: Value, count: Size, length: int) -> Value:
    """The last axis, cut short or padded with zeros, as `count` runs of `length`."""
    return core.reshape(fit_axis(x, -1, count * length), (*x.shape[:-1], count, length))


def _merge_runs(x: Value) -> Value:
    return core.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))


def _change_base(digits: Value, old: int, new: int, length: int) -> Value:
    """Converts numbers of up to 63 bits, whose digits lie along the last axis, to `length` in base `new`.

    Each old place value is written in the new base, and the columns are summed with carries. The
    numbers themselves never exist, so 32-bit arithmetic is enough.
    """
    places = [[old**i // new**j % new for j in range(length)] for i in range(digits.shape[-1])]
    columns = core.moveaxis(core.convert(digits, INT32) @ core.constant(np.array(places), INT32), -1, 0)

    def add_column(carry: Value, column: Value) -> list[Value]:
        total = column + carry
        return [total / new, core.binary("rem", total, new)]

    _, result = core.scan(add_column, [core.full(columns.shape[1:], 0, INT32)], [columns], length)
    return core.convert(core.moveaxis(result, 0, -1), UINT8)
