"""Types of fewer than eight bits. Each value is held, unchanged, in a one-byte type called its carrier.

XLA has such types, but on some versions it aborts the process on a float6 constant or on moving
2-bit integers, and JAX cannot always make a float6 array at all.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from jax import lax

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import INT8, UINT8, DType

_FLOAT4: DType = np.dtype(ml_dtypes.float4_e2m1fn)
_FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
_FLOAT4_LEVELS = np.arange(16, dtype=UINT8).view(_FLOAT4).astype(_FLOAT8)

CARRIERS: dict[DType, DType] = {
    np.dtype(narrow): carrier
    for carrier, narrow_types in [
        (INT8, [ml_dtypes.int2, ml_dtypes.int4]),
        (UINT8, [ml_dtypes.uint2, ml_dtypes.uint4]),
        (_FLOAT8, [ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn]),
    ]
    for narrow in narrow_types
}


def convert(x: jax.Array, dtype: DType) -> jax.Array:
    """Converts `x` to the sub-byte type `dtype`, as `core.Convert` does. The result is in its carrier."""
    if dtypes.is_float(dtype):
        return _round(x.astype(dtypes.at_least_float32(x.dtype)), dtype).astype(_FLOAT8)
    if dtypes.is_float(x.dtype):
        x = jnp.clip(x.astype(dtypes.at_least_float32(x.dtype)), *dtypes.finite_range(dtype))
    unused = 8 - dtypes.bit_width(dtype)
    return x.astype(CARRIERS[dtype]) << unused >> unused


def _round(x: jax.Array, dtype: DType) -> jax.Array:
    """Rounds to a sub-byte float type. Those have no infinity or NaN: infinities saturate, NaN becomes -0."""
    info = ml_dtypes.finfo(dtype)
    least, x = float(info.smallest_subnormal), jnp.clip(x, *dtypes.finite_range(dtype))
    normal = lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, info.nmant)
    rounded = jnp.where(abs(x) < float(info.smallest_normal), jnp.round(x / least) * least, normal)
    return jnp.where(jnp.isnan(x), -0.0, rounded)


def bitcast(x: jax.Array, dtype: DType) -> jax.Array:
    """Reinterprets the bits of `x` as `dtype`, where both types have four bits or both have two."""
    if x.dtype == _FLOAT8:
        x = jnp.argmax(x.view(UINT8)[..., None] == _FLOAT4_LEVELS.view(UINT8), -1)
    return jnp.asarray(_FLOAT4_LEVELS)[x & 15] if dtype == _FLOAT4 else convert(x, dtype)


def exposed(x: jax.Array | dtypes.Array, dtype: DType) -> jax.Array | dtypes.Array:
    """Converts an output from its carrier to its declared type.

    Float6 becomes a NumPy array, or under a trace stays in its carrier.
    """
    if dtypes.bit_width(dtype) != 6:
        return x.astype(dtype)
    return x if isinstance(x, jax.core.Tracer) else np.asarray(x).astype(dtype)
