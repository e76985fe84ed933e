"""Constants, ranges and random numbers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.lowering import types
from onnx2jax.lowering.context import Context, Lowered, lower

KEY_IMPLEMENTATION = "threefry2x32"
# Up to so many numbers are drawn as a vector. They are the same, and XLA on a CPU compiles that in as little
# as a quarter of the time. More keep their axes, along which a mesh may divide them.
_SMALL_DRAW = 2**18


@lower.register
def _constant(op: core.Constant, context: Context) -> Lowered:
    dtype = context.dtype(op.dtype)
    if op.value.dtype != dtypes.STRING:
        return jnp.asarray(types.narrowed(op.value, dtype))
    if not any(isinstance(x, core.Dim) for x in op.value.flat):
        return jnp.asarray(types.narrowed(op.value.astype(op.dtype), dtype))
    elements = [
        jnp.asarray(context.size(x)).astype(dtype)
        if isinstance(x, core.Dim)
        else types.narrowed(np.array(x), dtype)
        for x in op.value.flat
    ]
    return jnp.stack(elements).reshape(op.value.shape)


@lower.register
def _iota(op: core.Iota, context: Context) -> Lowered:
    return lax.iota(context.dtype(op.dtype), context.length(op.size))


def _key(data: jax.Array) -> jax.Array:
    key: jax.Array = jax.random.wrap_key_data(data, impl=KEY_IMPLEMENTATION)
    return key


@lower.register
def _fold_in(op: core.FoldIn, context: Context, key: jax.Array, data: jax.Array) -> Lowered:
    return jax.random.key_data(jax.random.fold_in(_key(key), data.astype(np.uint32)))


@lower.register
def _random(op: core.Random, context: Context, key: jax.Array) -> Lowered:
    draw = jax.random.normal if op.distribution == "normal" else jax.random.uniform
    shape = context.shape(op.shape)
    drawn = (math.prod(shape),) if core.at_most(core.product(op.shape), _SMALL_DRAW) else shape
    return draw(_key(key), drawn, context.dtype(op.dtype)).reshape(shape)
