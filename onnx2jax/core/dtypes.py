"""Element types: NumPy dtypes, numbered as ONNX numbers them."""

from functools import lru_cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from onnx2jax.core.errors import InvalidModelError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
FLOAT8_E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)
STRING: DType = np.dtype(object)

# The float types that arithmetic is done in. The narrower ones only store quantized values.
STANDARD_FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
HALF_FLOATS = frozenset((FLOAT16, BFLOAT16))

_NAMES = """float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 complex64
    complex128 bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn
    float8_e8m0fnu uint2 int2 float6_e2m3fn float6_e3m2fn"""
_BY_CODE: dict[int, DType] = {
    code: np.dtype(getattr(ml_dtypes, name, name)) for code, name in enumerate(_NAMES.split(), start=1)
}
_FLOATS = frozenset(d for d in _BY_CODE.values() if "float" in d.name)
_INTEGERS = frozenset(d for d in _BY_CODE.values() if "int" in d.name)


def from_onnx(code: int) -> DType:
    """The dtype for a `TensorProto.DataType`."""
    if code not in _BY_CODE:
        raise InvalidModelError(f"{code} is not an ONNX element type")
    return _BY_CODE[code]


def is_float(dtype: DType) -> bool:
    return dtype in _FLOATS


def is_integer(dtype: DType) -> bool:
    return dtype in _INTEGERS


def is_signed(dtype: DType) -> bool:
    return dtype in _INTEGERS and not dtype.name.startswith("u")


def bit_width(dtype: DType) -> int:
    if is_float(dtype):
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits) if is_integer(dtype) else 8 * dtype.itemsize


def finite_range(dtype: DType) -> tuple[float, float]:
    """The least and the greatest finite value. They are exact ints for an integer type."""
    if dtype == BOOL:
        return 0, 1
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)


def extremes(dtype: DType) -> tuple[float, float]:
    """The lowest and the highest value of a type: infinities for a standard float, else its finite range.

    They are the identities of max and of min.
    """
    return (-np.inf, np.inf) if dtype in STANDARD_FLOATS else finite_range(dtype)


def at_least_float32(dtype: DType) -> DType:
    """float64 for float64, and otherwise float32: the type for statistics and long sums."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


@lru_cache(maxsize=64)
def dtype_name(dtype: DType) -> str:
    return "string" if dtype == STRING else dtype.name
