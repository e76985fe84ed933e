"""Ops that make tensors from nothing: constants, ranges and random numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onnx2jax.core.checks import check_sizes
from onnx2jax.core.dim import Dim, Shape, Size
from onnx2jax.core.dtypes import FLOAT64, HALF_FLOATS, INT64, STANDARD_FLOATS, STRING, UINT32, Array, DType
from onnx2jax.core.graph import Constant, Op, Parameter, TensorType, Value, apply
from onnx2jax.core.layout import broadcast_to

KEY = TensorType(UINT32, (2,))


@dataclass(frozen=True)
class Iota(Op):
    """The vector 0, 1, ..., size - 1."""

    size: Size
    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, check_sizes((self.size,)))

    def fold(self, *operands: Array) -> Array:
        return np.arange(int(self.size))


@dataclass(frozen=True)
class FoldIn(Op):
    """Derives an independent random key from a key and an integer scalar."""

    def infer(self, *operands: TensorType) -> TensorType:
        return KEY


@dataclass(frozen=True)
class Random(Op):
    """Draws standard normal numbers, or uniform ones in [0, 1), from the key that is its operand."""

    distribution: Literal["normal", "uniform"]
    shape: Shape
    dtype: DType

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(self.dtype, check_sizes(self.shape))


def parameter(type_: TensorType, name: str = "") -> Value:
    return apply(Parameter(type_, name))


def constant(value: object, dtype: DType | None = None) -> Value:
    """Builds a Constant from an array, a number, a Dim, or nested lists of them.

    Dims are int64 unless `dtype` is given.
    """
    array = np.array(value, dtype=object) if dtype == STRING else np.asarray(value)
    if array.dtype.kind == "U":
        array = array.astype(object)
    if dtype is None:
        symbolic = array.dtype == STRING and any(isinstance(x, Dim) for x in array.flat)
        dtype = INT64 if symbolic else array.dtype
    if dtype in HALF_FLOATS and array.dtype.kind in "iu":  # a count may be too large for 16 bits
        array = array.astype(FLOAT64)
    if array.dtype not in (dtype, STRING) and not (array.dtype == FLOAT64 and dtype in STANDARD_FLOATS):
        with np.errstate(all="ignore"):
            array = array.astype(dtype)
    return apply(Constant(array, dtype))


def full(shape: Sequence[Size], value: float | Dim | str, dtype: DType) -> Value:
    return broadcast_to(constant(value, dtype), shape)


def iota(size: Size, dtype: DType = INT64) -> Value:
    return apply(Iota(size, dtype))
