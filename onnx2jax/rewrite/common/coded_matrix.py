"""Reads a quantized weight from the graph, whatever casts, reshapes and transposes follow it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2jax import core
from onnx2jax.core import WORD_BITS, Binary, Composite, Dequantized, Part, Value, dtypes
from onnx2jax.core.dtypes import FLOAT32, FLOAT64, INT32, UINT8, DType

_UINT4 = dtypes.from_onnx(21)
_FIELD_WIDTHS = (1, 2, 4, 8)
_MIN_SPLIT_BLOCK = 8  # the scales of shorter blocks would take more room than the codes save


@dataclass(frozen=True)
class CodedMatrix:
    """A quantized weight as a matrix, with all axes but its last merged.

    The fields mean what they do in `Dequantized`. Each tensor of `by_block` has an entry for each block, or
    else just one along an axis.
    """

    codes: Value
    bits: int
    least: float
    axis: int
    block: int
    by_block: Mapping[Part, Value]
    tables: Mapping[Part, Value]  # the levels and the groups, where there are any

    @property
    def shape(self) -> tuple[int, ...]:
        return core.static(self.codes.shape)

    @property
    def is_uniform(self) -> bool:
        return all(part.size == 1 for part in self.by_block.values())

    @property
    def code_type(self) -> DType | None:
        """The type of the codes if they are 8-bit floats, and else None. Narrower floats have levels."""
        return self.codes.dtype if _is_small_float(self.codes) and self.bits == 8 else None

    def transposed(self) -> "CodedMatrix":
        by_block = {name: core.transpose(part, (1, 0)) for name, part in self.by_block.items()}
        return replace(self, codes=core.transpose(self.codes, (1, 0)), axis=1 - self.axis, by_block=by_block)

    def with_blocks_down(self, preferred: int) -> tuple["CodedMatrix", int]:
        """The matrix turned so that its blocks run along axis 0, and the axis that they ran along before.

        If all blocks are alike, they count as running along the axis `preferred`.
        """
        matrix = replace(self, axis=preferred, block=self.shape[preferred]) if self.is_uniform else self
        return matrix.transposed() if matrix.axis else matrix, matrix.axis

    def fields(self, codes: Value) -> Value:
        """Converts some of this matrix's codes to int32 numbers that count from 0."""
        if _is_small_float(codes):
            return core.convert(core.bitcast(codes, _UINT4 if self.bits == 4 else UINT8), INT32)
        if dtypes.is_float(codes.dtype):
            return core.convert(codes - self.least, INT32)
        return core.convert(codes, INT32) - int(self.least) if self.least else core.convert(codes, INT32)


def coded_matrix(x: Value) -> CodedMatrix | None:
    """Reads `x` as a quantized matrix.

    Returns None unless `x` is made of stored codes of up to 8 bits, in blocks that its shape keeps whole.
    """
    if x.node.varies or x.rank < 2 or not core.is_static(x.shape) or 0 in x.shape or x.dtype == FLOAT64:
        return None
    match x:
        case Value(Composite(Dequantized() as meaning), operands):
            return _from_composite(meaning, *operands)
        case Value(core.Unary("rounded") | core.Convert(), (source,)) if _keeps_values(x, source):
            return coded_matrix(source)
        case Value(core.Transpose((1, 0)), (source,)) if found := coded_matrix(source):
            return found.transposed()
        case Value(core.Reshape(shape), (source,)) if found := coded_matrix(source):
            return _reshaped(found, int(shape[-1]))
    return None


def _keeps_values(x: Value, source: Value) -> bool:
    """Whether the cast `x` keeps the values of `source`, to the precision of its result.

    A cast between floats does, unless it follows an explicit rounding.
    """
    return x.dtype in dtypes.STANDARD_FLOATS and source.op != core.Unary("rounded")


def _is_small_float(x: Value) -> bool:
    return dtypes.is_float(x.dtype) and x.dtype not in dtypes.STANDARD_FLOATS


def _from_composite(meaning: Dequantized, codes: Value, *operands: Value) -> CodedMatrix | None:
    parts = dict(zip(meaning.parts, operands, strict=True))
    tables: dict[Part, Value] = {
        name: parts.pop(name) for name in meaning.parts if name in ("levels", "groups")
    }
    if meaning.bits > _FIELD_WIDTHS[-1] or (_is_small_float(codes) and meaning.bits not in _FIELD_WIDTHS):
        return None
    if _is_small_float(codes) and meaning.bits < 8:
        levels = np.arange(2**meaning.bits, dtype=UINT8).view(codes.dtype)
        tables["levels"] = core.constant(levels.astype(FLOAT32))
    parts = {name: _without_repeats(part) for name, part in parts.items()}
    is_uniform = all(part.size == 1 for part in parts.values())
    axis = 1 if is_uniform else meaning.axis % codes.rank - (codes.rank - 2)
    if axis != 1 and core.product(codes.shape[:-2]) != 1:
        return None
    codes = core.reshape(codes, (-1, codes.shape[-1]))
    if axis < 0:
        return None
    if meaning.block_size and not is_uniform:
        block = min(int(meaning.block_size), int(codes.shape[axis]))
        parts = {name: core.reshape(x, (-1, x.shape[-1] if x.rank else 1)) for name, x in parts.items()}
    else:  # with a scale for each index along the axis, each slice across it is one block
        parts = {name: core.along(x, axis, 2) for name, x in parts.items()}
        axis, block = 1 - axis, int(codes.shape[1 - axis])
    return CodedMatrix(codes, meaning.bits, meaning.least, axis, block, parts, tables)


def _without_repeats(part: Value) -> Value:
    return part.inputs[0] if isinstance(part.op, core.Broadcast) and part.inputs[0].size == 1 else part


def _reshaped(matrix: CodedMatrix, width: int) -> CodedMatrix | None:
    """The matrix with rows of length `width`, or None if its blocks do not allow that.

    Blocks that run along the rows are split, if the new rows cut them.
    """
    rows, old = matrix.shape
    if width == old:
        return matrix
    codes = core.reshape(matrix.codes, (-1, width))
    if "groups" in matrix.tables:
        return None
    if matrix.is_uniform:
        return replace(matrix, codes=codes, axis=1, block=width)
    block = math.gcd(matrix.block, old, width)
    if matrix.axis != 1 or block < min(_MIN_SPLIT_BLOCK, matrix.block):
        return None

    def split(part: Value) -> Value:
        repeated = core.broadcast_to(part[..., None], (*part.shape, core.ceil_div(matrix.block, block)))
        return core.reshape(core.reshape(repeated, (rows, -1))[:, : old // block], (-1, width // block))

    by_block = {name: part if part.size == 1 else split(part) for name, part in matrix.by_block.items()}
    return replace(matrix, codes=codes, block=block, by_block=by_block)


@dataclass(frozen=True)
class Packing:
    """A matrix whose blocks run along axis 0, as `PackedDot` takes it."""

    words: Value
    bits: int
    block: int
    parts: Mapping[Part, Value]


def packed(matrix: CodedMatrix) -> Packing:
    """Packs the codes into words, in the narrowest fields of which a block fills whole words.

    If there is no such width, a table of groups gives each row's block.
    """
    rows, block, parts = matrix.shape[0], matrix.block, {**matrix.by_block, **matrix.tables}
    zeros = parts.get("zeros", core.full((1, 1), 0, FLOAT32))
    parts["zeros"] = core.convert(zeros, FLOAT32) - matrix.least
    widths = [bits for bits in _FIELD_WIDTHS if bits >= matrix.bits]
    if block >= rows or "groups" in parts:
        block = int(core.ceil_div(rows, WORD_BITS)) * WORD_BITS
    bits = next((bits for bits in widths if block * bits % WORD_BITS == 0), widths[0])
    if block * bits % WORD_BITS:
        parts["groups"] = core.iota(rows, INT32) / block
        block = int(core.ceil_div(rows, WORD_BITS)) * WORD_BITS
    if not (matrix.least or rows % block) and (stored := _stored_bytes(matrix.codes, bits)) is not None:
        return Packing(core.transpose(core.apply(core.Words(), stored), (1, 0)), bits, block, parts)
    fields = core.pad_axis(matrix.fields(matrix.codes), 0, 0, -rows % block)
    return Packing(core.apply(core.Pack(bits), fields), bits, block, parts)


def _stored_bytes(codes: Value, bits: int) -> Value | None:
    """The bytes that hold each column of codes as a word does, lowest bits first, if the file has them so.

    Their words then only move the file's bits, which needs no compilation, and can stand for the weight.
    """
    if codes.op != core.Transpose((1, 0)) or codes.dtype != UINT8:
        return None
    fields = codes.inputs[0]
    while isinstance(fields.op, core.Reshape):
        fields = fields.inputs[0]
    match fields:
        case Value(Binary("and"), (Value(Binary("shift_right"), (repeated, shifts)), mask)):
            stored, places = _unspread(repeated), range(0, 8, bits)
            is_repeated = stored.shape[-1:] == (1,) and fields.shape == (*stored.shape[:-1], len(places))
            if is_repeated and _is_along_rows(shifts, places) and _is_along_rows(mask, [2**bits - 1]):
                return core.reshape(stored, (codes.shape[1], -1))
    return None


def _unspread(x: Value) -> Value:
    return x.inputs[0] if isinstance(x.op, core.Broadcast) else x


def _is_along_rows(x: Value, numbers: Sequence[int]) -> bool:
    """Whether `x` repeats these numbers along its last axis, or has this one number everywhere."""
    data, is_last = _unspread(x).data, isinstance(x.op, core.Broadcast) and x.op.axes in ((), (x.rank - 1,))
    return is_last and data is not None and data.ravel().tolist() == list(numbers)
