"""The operators that select, join, fill in and scale features before a model reads them."""

import math
from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import ShapeError, Value, dtypes
from onnx2jax.core.dtypes import FLOAT32
from onnx2jax.ops.attributes import as_indices, check_length, one_of
from onnx2jax.ops.operands import fit_axis
from onnx2jax.ops.registry import ML, operator


def _per_feature(name: str, numbers: Sequence[float], x: Value) -> Value:
    if len(numbers) == 1:
        return core.constant(numbers[0], x.dtype)
    if not x.rank or core.differ(x.shape[-1], len(numbers)):
        raise ShapeError(f"{name} has {len(numbers)} elements, but must have 1 or one per feature of {x}")
    return core.constant(numbers, x.dtype)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    """Selects features along the last axis. A vector counts as one row."""
    size = x.shape[core.normalize_axis(-1, x.rank)]
    return core.gather(x[None] if x.rank == 1 else x, [core.check_index(core.flatten(indices), size)], -1)


@operator("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return core.convert(core.widen(x) > threshold, x.dtype)


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*xs: Value, inputdimensions: Sequence[int] = ()) -> Value:
    """Joins the inputs side by side, each cut or padded with zeros to its stated width."""
    check_length("inputdimensions", as_indices("inputdimensions", inputdimensions), 0, len(xs))
    blocks = [
        core.reshape(x, (x.shape[0], core.product(x.shape[1:])) if x.rank > 1 else (1, x.size)) for x in xs
    ]
    if inputdimensions:
        blocks = [fit_axis(x, 1, width) for x, width in zip(blocks, inputdimensions, strict=True)]
    return core.concat([core.convert(x, FLOAT32) for x in blocks], 1)


@operator("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Sequence[float] = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    values = one_of(imputed_value_floats=imputed_value_floats, imputed_value_int64s=imputed_value_int64s)
    core.check_kind(f"imputing {values.dtype} values", x.type, values.dtype.kind)
    replaced = replaced_value_float if dtypes.is_float(x.dtype) else replaced_value_int64
    missing = core.is_nan(x) if math.isnan(replaced) else core.equal(x, replaced)
    return core.where(missing, _per_feature("the imputed value", values.tolist(), x), x)


@operator("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    """Divides each row by its norm. MAX is the greatest element, not the greatest magnitude."""
    core.check_choice("norm", norm, ("MAX", "L1", "L2"))
    core.check_rank("the input", x, 1, 2)
    x = core.widen(x)
    if norm == "MAX":
        total = core.reduce_max(x, -1, keepdims=True)
    else:
        total = core.reduce_sum(abs(x) if norm == "L1" else x * x, -1, keepdims=True)
    total = core.where(core.equal(total, 0), 1, total)
    return core.convert(x / (core.sqrt(total) if norm == "L2" else total), FLOAT32)


@operator("Scaler", domain=ML)
def scaler(x: Value, *, offset: Sequence[float] = (0.0,), scale: Sequence[float] = (1.0,)) -> Value:
    x = core.widen(x)
    return core.convert((x - _per_feature("offset", offset, x)) * _per_feature("scale", scale, x), FLOAT32)
