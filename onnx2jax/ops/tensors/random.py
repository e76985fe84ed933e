"""Operators that draw random numbers. A `seed` selects a stream of the call's key, or of a fixed one."""

import struct
import zlib
from collections.abc import Sequence
from typing import Literal

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Size, Value, dtypes
from onnx2jax.core.dtypes import BOOL, FLOAT32, DType
from onnx2jax.ops.attributes import as_float_type
from onnx2jax.ops.registry import Fixed, operator


def _draw(
    distribution: Literal["normal", "uniform"], shape: Sequence[Size], dtype: DType, seed: float | None
) -> Value:
    """Draws in at least float32: narrower uniform numbers are too coarse to compare with a probability."""
    stream = None if seed is None else zlib.crc32(struct.pack("<d", seed))
    return core.random(distribution, shape, dtypes.at_least_float32(dtype), stream)


def _float_type(code: int | None, default: DType = FLOAT32) -> DType:
    return as_float_type("the result's type", default if code is None else dtypes.from_onnx(code))


def _normal(shape: Sequence[Size], dtype: DType, mean: float, scale: float, seed: float | None) -> Value:
    return core.convert(mean + scale * _draw("normal", shape, dtype, seed), dtype)


def _uniform(shape: Sequence[Size], dtype: DType, low: float, high: float, seed: float | None) -> Value:
    return core.convert(low + (high - low) * _draw("uniform", shape, dtype, seed), dtype)


@operator("RandomNormal")
def random_normal(
    *, shape: Sequence[int], dtype: int = 1, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _normal(shape, _float_type(dtype), mean, scale, seed)


@operator("RandomNormalLike")
def random_normal_like(
    x: Value, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Value:
    return _normal(x.shape, _float_type(dtype, x.dtype), mean, scale, seed)


@operator("RandomUniform")
def random_uniform(
    *, shape: Sequence[int], dtype: int = 1, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _uniform(shape, _float_type(dtype), low, high, seed)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Value, *, dtype: int | None = None, low: float = 0.0, high: float = 1.0, seed: float | None = None
) -> Value:
    return _uniform(x.shape, _float_type(dtype, x.dtype), low, high, seed)


@operator("Bernoulli", since=15)
def bernoulli(x: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    hits = _draw("uniform", x.shape, x.dtype, seed) < core.widen(x)
    return core.convert(hits, x.dtype if dtype is None else dtypes.from_onnx(dtype))


@operator("Multinomial", since=7)
def multinomial(x: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None) -> Value:
    """Samples by the Gumbel-max trick, which never picks a masked class, unlike rounded cumulative sums."""
    core.check_rank("the input", x, 2)
    core.check_choice("the result's type", dtypes.from_onnx(dtype).name, ("int32", "int64"))
    uniform = _draw("uniform", (x.shape[0], sample_size, x.shape[1]), x.dtype, seed)
    gumbel = -core.log(-core.log(core.maximum(uniform, float(np.finfo(FLOAT32).tiny))))
    logits = core.widen(x) - core.reduce_max(core.widen(x), 1, keepdims=True)  # large logits would hide noise
    return core.convert(core.argmax(logits[:, None] + gumbel, 2), dtypes.from_onnx(dtype))


def _is_zero(x: Value) -> bool:
    return x.data is not None and not x.data.any()


@operator("Dropout", since=12)
def dropout(
    x: Value, ratio: Fixed | None = None, training_mode: Fixed | None = None, *, seed: int | None = None
) -> tuple[Value, Value]:
    ratio = core.constant(0.5, FLOAT32) if ratio is None else core.reshape(ratio, ())
    if training_mode is None or _is_zero(training_mode) or _is_zero(ratio):
        return x, core.full(x.shape, True, BOOL)
    wide = core.widen(x)
    ratio = core.where(core.reshape(training_mode, ()), core.convert(ratio, wide.dtype), 0)
    if ratio.data is not None and not 0 <= ratio.data <= 1:
        raise InvalidModelError(f"ratio is {ratio.data}, but must be between 0 and 1")
    mask = _draw("uniform", x.shape, x.dtype, seed) >= ratio
    scale = 1 / core.where(ratio < 1, 1 - ratio, 1)
    return core.convert(core.where(mask, wide * scale, 0), x.dtype), mask


@operator("Dropout", since=10)
def dropout_10(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    """From opset 7 to 11 a model has no way to ask for training."""
    return dropout(x)


@operator("Dropout", since=7)
def dropout_7(x: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return dropout_1(x, is_test=1)


@operator("Dropout", since=1)
def dropout_1(x: Value, *, ratio: float = 0.5, is_test: int = 0) -> tuple[Value, Value]:
    """Before opset 10, the mask has the type of the data."""
    y, mask = dropout(x, core.constant(ratio, FLOAT32), core.constant(not is_test))
    return y, core.convert(mask, x.dtype)
