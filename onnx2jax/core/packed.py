"""Ops on quantized weights that stay packed. Only rewrites make them, so they need no rule for padding."""

from dataclasses import dataclass

import numpy as np

from onnx2jax.core.checks import check_shape
from onnx2jax.core.composites import Part
from onnx2jax.core.dtypes import INT32, Array, DType
from onnx2jax.core.graph import Op, TensorType

WORD_BITS = 32


@dataclass(frozen=True)
class Pack(Op):
    """Packs an int32 matrix of unsigned codes into words. Each holds consecutive rows, lowest bits first."""

    bits: int

    def infer(self, *operands: TensorType) -> TensorType:
        (codes,) = operands
        rows, columns = codes.shape
        count = rows // (WORD_BITS // self.bits)
        check_shape("a matrix to pack", codes, (count * WORD_BITS // self.bits, columns))
        return TensorType(codes.dtype, (count, columns))


@dataclass(frozen=True)
class Words(Op):
    """Reads each four bytes in the rows of a uint8 matrix as one int32, with the first in its lowest bits."""

    def infer(self, *operands: TensorType) -> TensorType:
        rows, columns = operands[0].shape
        check_shape("a matrix of bytes", operands[0], (rows, columns // 4 * 4))
        return TensorType(INT32, (rows, columns // 4))

    def fold(self, *operands: Array) -> Array:
        return np.ascontiguousarray(operands[0]).view("<i4")


@dataclass(frozen=True)
class PackedDot(Op):
    """Multiplies the last axis of x by a packed quantized matrix, or by its transpose.

    The operands are x, the words that `Pack` gives, and then `parts`, which mean what they do in
    `Dequantized` and always include scales and zeros. Each `block` rows share a row of those, unless there
    are groups. A block is a whole number of words, and the words fill the last block.
    """

    rows: int
    bits: int
    block: int
    parts: tuple[Part, ...]
    code_type: DType | None  # the 8-bit float whose bits a code is, if it is not an integer
    transposed: bool
    # How much of the matrix is unpacked at a time, or None where XLA can unpack it inside its own product.
    tile_bytes: int | None
    dtype: DType | None = None  # the result's type; None for that of x

    def infer(self, *operands: TensorType) -> TensorType:
        x, words, *_ = operands
        summed, kept = (words.shape[1], self.rows) if self.transposed else (self.rows, words.shape[1])
        check_shape("the left operand of a packed product", x, (*x.shape[:-1], summed))
        return TensorType(x.dtype if self.dtype is None else self.dtype, (*x.shape[:-1], kept))
