"""Cast, CastLike and BitCast."""

import math
from functools import partial

import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, InvalidModelError, TensorType, Value, dtypes
from onnx2jax.core.dtypes import FLOAT8_E8M0, FLOAT32, FLOAT64, INT32, STRING, UINT8, Array, DType
from onnx2jax.ops.registry import operator

# The names that `to` takes before opset 6, in the order of their codes.
_TYPE_NAMES = "FLOAT UINT8 INT8 UINT16 INT16 INT32 INT64 STRING BOOL FLOAT16 DOUBLE UINT32 UINT64"
_TYPE_CODES = {name: code for code, name in enumerate(_TYPE_NAMES.split(), start=1)}

# What to add to a float32's 23 bits of fraction, so that a carry out of them means rounding up.
_ROUNDING_OFFSETS = {"down": 0, "nearest": 1 << 22, "up": (1 << 23) - 1}


@operator("Cast", since=24)
def cast(x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast_to(x, dtypes.from_onnx(to), saturate, round_mode)


@operator("Cast", since=6)
def cast_6(x: Value, *, to: int, saturate: int = 1) -> Value:
    return _cast_before_24(x, dtypes.from_onnx(to), saturate)


@operator("Cast", since=1)
def cast_1(x: Value, *, to: str) -> Value:
    core.check_choice("to", to, _TYPE_CODES)
    return cast(x, to=_TYPE_CODES[to])


@operator("CastLike", since=24)
def cast_like(x: Value, target: Value, *, saturate: int = 1, round_mode: str = "up") -> Value:
    return cast_to(x, target.dtype, saturate, round_mode)


@operator("CastLike", since=15)
def cast_like_15(x: Value, target: Value, *, saturate: int = 1) -> Value:
    return _cast_before_24(x, target.dtype, saturate)


@operator("BitCast", since=26)
def bit_cast(x: Value, *, to: int) -> Value:
    dtype = dtypes.from_onnx(to)
    if any(d == STRING or dtypes.bit_width(d) == 6 for d in (x.dtype, dtype)):
        raise InvalidModelError(f"cannot reinterpret {x} as {dtypes.dtype_name(dtype)}")
    return core.bitcast(x, dtype)


def cast_to(x: Value, dtype: DType, saturate: int = 1, round_mode: str = "up") -> Value:
    """ONNX's conversion between any two types. Unlike `core.convert`, it always rounds 16-bit floats."""
    core.check_choice("round_mode", round_mode, _ROUNDING_OFFSETS)
    x = core.rounded(x)
    if x.dtype == dtype:
        return x
    if dtype == STRING:
        return core.host(_format_numbers, [x], [TensorType(STRING, x.shape)])[0]
    if x.dtype == STRING:
        parsed = TensorType(FLOAT32 if _is_small_float(dtype) else dtype, x.shape)
        (x,) = core.host(partial(_parse_numbers, dtype=parsed.dtype), [x], [parsed])
    if dtype == FLOAT8_E8M0:
        return _to_power_of_two(core.widen(x), saturate, round_mode)
    if _is_small_float(dtype):
        x = core.widen(x)
        if saturate or dtypes.bit_width(dtype) < 8:
            x = core.clip(x, *dtypes.finite_range(dtype))
    elif dtypes.is_float(x.dtype) and dtypes.is_integer(dtype) and dtypes.bit_width(dtype) < 32:
        x = _truncated(x, dtype)
    return core.rounded(core.convert(x, dtype))


def _is_small_float(dtype: DType) -> bool:
    return dtypes.is_float(dtype) and dtype not in dtypes.STANDARD_FLOATS


def _truncated(x: Value, dtype: DType) -> Value:
    """Truncates a float to int32, on its way to the narrower `dtype`. ONNX leaves an overflow undefined.

    Whole bytes then wrap around, as in other runtimes. Smaller types give 0, as in NumPy with ml_dtypes.
    """
    whole, (low, high) = core.convert(x, INT32), dtypes.finite_range(dtype)
    return whole if dtypes.bit_width(dtype) >= 8 else core.where((whole < low) | (whole > high), 0, whole)


def _cast_before_24(x: Value, dtype: DType, saturate: int) -> Value:
    """Cast before opset 24, where an infinity becomes NaN in the float types without a negative zero."""
    if dtype.name.endswith("fnuz") and dtypes.is_float(x.dtype):
        x = core.widen(core.rounded(x))
        x = core.where(core.equal(abs(x), math.inf), math.nan, x)
    return cast_to(x, dtype, saturate)


def _to_power_of_two(x: Value, saturate: int, round_mode: str) -> Value:
    """Converts to float8e8m0, a float32's exponent field. It works on bits: the least value is subnormal."""
    single = core.convert(x, FLOAT32)
    bits = core.bitcast(single, INT32) & 0x7FFFFFFF
    if x.dtype == FLOAT64:  # rounding to an odd fraction keeps the second rounding right
        excess = abs(core.convert(single, FLOAT64)) - abs(x)
        bits = core.where(abs(excess) > 0, (bits - core.convert(excess > 0, INT32)) | 1, bits)
    least, infinity = 1 << 22, 0xFF << 23
    ranked = core.where(bits < 2 * least, 2 * core.maximum(bits - least, 0), core.minimum(bits, infinity))
    code = core.binary("shift_right", ranked + _ROUNDING_OFFSETS[round_mode], 23)
    if saturate:
        code = core.where(bits > infinity, 0xFF, core.minimum(code, 0xFE))
    else:
        code = core.where(bits < least, 0xFF, code)
    return core.bitcast(core.convert(code, UINT8), FLOAT8_E8M0)


def _format_number(number: float) -> str:
    """Writes a number as ONNX Runtime does, since models look such strings up in tables."""
    if isinstance(number, int):
        return str(int(number))
    if math.isnan(number):
        return "NaN"
    return f"{number:.8g}".replace("inf", "INF")


def _format_numbers(x: Array) -> list[Array]:
    numbers = x.astype(FLOAT64) if dtypes.is_float(x.dtype) else x
    return [np.array([_format_number(n) for n in numbers.ravel().tolist()], STRING).reshape(x.shape)]


def _parse_number(text: str, whole: bool) -> float:
    """Reads a number from text. With `whole`, it reads an integer exactly, wrapping around at 64 bits."""
    try:
        if not whole:
            return float(text)
        return (int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))) % 2**64
    except (ValueError, OverflowError):
        raise InputError(f"cannot read {text!r} as {'an integer' if whole else 'a number'}") from None


def _parse_numbers(x: Array, dtype: DType) -> list[Array]:
    whole = dtypes.is_integer(dtype)
    numbers = np.array([_parse_number(text, whole) for text in x.flat], np.uint64 if whole else FLOAT64)
    with np.errstate(over="ignore"):
        return [numbers.astype(dtype).reshape(x.shape)]
