"""Gathers, scatters, dynamic slices, and the checks on their indices."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.lowering import symbolic
from onnx2jax.lowering.context import Context, Lowered, lower

_SCATTERS = {"set": lax.scatter, "add": lax.scatter_add, "max": lax.scatter_max, "min": lax.scatter_min}


def _index_vectors(x: jax.Array, indices: Sequence[jax.Array]) -> jax.Array:
    """The indices into `x`, stacked on a last axis in a form in which JAX sees those out of range.

    JAX compares a narrow index with the axis's size in its own type, and may cut a wide one to 32 bits.
    """
    stacked = jnp.stack(indices, -1)
    if stacked.dtype.itemsize == 8:
        beyond = max([2**31 - 1, *(size for size in x.shape if isinstance(size, int))])
        return jnp.clip(stacked, -1 if dtypes.is_signed(stacked.dtype) else 0, beyond)
    return stacked if stacked.dtype.itemsize == 4 else stacked.astype(np.int32)


def _axes(
    op: core.Gather | core.Scatter, x: jax.Array, indices: Sequence[jax.Array]
) -> tuple[tuple[int, ...], ...]:
    """The result's axes that come from x, the indexed axes of x, and the batch axes."""
    count, inner = len(indices), indices[0].ndim - op.batch
    kept = (*range(op.batch, op.axis), *range(op.axis + inner, x.ndim - count + inner))
    return kept, tuple(range(op.axis, op.axis + count)), tuple(range(op.batch))


def _missing(dtype: dtypes.DType) -> float:
    """The value that a gather reads at an index out of range: NaN, or an extreme of the type."""
    if dtype in dtypes.STANDARD_FLOATS or dtype.kind == "c":
        return np.nan
    return dtypes.finite_range(dtype)[not dtypes.is_signed(dtype)]


@lower.register
def _check(op: core.Check, context: Context, x: jax.Array, ok: jax.Array) -> Lowered:
    return x


@lower.register
def _gather(op: core.Gather, context: Context, x: jax.Array, *indices: jax.Array) -> Lowered:
    kept, indexed, batch = _axes(op, x, indices)
    if 0 in x.shape:
        shape = (*x.shape[: op.axis], *indices[0].shape[op.batch :], *x.shape[op.axis + len(indices) :])
        return lax.full(shape, _missing(x.dtype), x.dtype)
    x = symbolic.at_least_one(x, indexed, _missing(x.dtype))
    numbers = lax.GatherDimensionNumbers(kept, indexed, indexed, batch, batch)
    sizes = [1 if axis in indexed + batch else size for axis, size in enumerate(x.shape)]
    if op.in_range:
        return lax.gather(x, _index_vectors(x, indices), numbers, sizes, mode="promise_in_bounds")
    return lax.gather(
        x, _index_vectors(x, indices), numbers, sizes, mode="fill", fill_value=_missing(x.dtype)
    )


@lower.register
def _scatter(
    op: core.Scatter, context: Context, x: jax.Array, updates: jax.Array, *indices: jax.Array
) -> Lowered:
    if 0 in x.shape or 0 in updates.shape:
        return x
    kept, indexed, batch = _axes(op, x, indices)
    numbers = lax.ScatterDimensionNumbers(kept, indexed, indexed, batch, batch)
    if op.mode == "mul":
        return x * _products(numbers, x.shape, _index_vectors(x, indices), updates)
    return _SCATTERS[op.mode](x, _index_vectors(x, indices), updates, numbers, mode="drop")


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _products(
    numbers: lax.ScatterDimensionNumbers, shape: tuple[int, ...], index: jax.Array, updates: jax.Array
) -> jax.Array:
    """The product of the updates at each position. JAX has no derivative for it when indices repeat."""
    return lax.scatter_mul(jnp.ones(shape, updates.dtype), index, updates, numbers, mode="drop")


@_products.defjvp
def _products_jvp(
    numbers: lax.ScatterDimensionNumbers,
    shape: tuple[int, ...],
    primals: tuple[jax.Array, jax.Array],
    tangents: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (index, updates), (_, change) = primals, tangents

    def sums(terms: jax.Array) -> jax.Array:
        return lax.scatter_add(jnp.zeros(shape, terms.dtype), index, terms, numbers, mode="drop")

    is_zero = updates == 0
    nonzero, zeros = jnp.where(is_zero, 1, updates), sums(is_zero.astype(np.int32))
    through_zero = jnp.where(zeros == 1, sums(jnp.where(is_zero, change, 0)), 0)
    relative = jnp.where(zeros == 0, sums(change / nonzero), through_zero)
    return _products(numbers, shape, index, updates), _products(numbers, shape, index, nonzero) * relative


@lower.register
def _dynamic_slice(op: core.DynamicSlice, context: Context, x: jax.Array, start: jax.Array) -> Lowered:
    return lax.dynamic_slice_in_dim(x, start, context.length(op.size), op.axis, allow_negative_indices=False)


@lower.register
def _dynamic_update(
    op: core.DynamicUpdate, context: Context, x: jax.Array, update: jax.Array, start: jax.Array
) -> Lowered:
    return lax.dynamic_update_slice_in_dim(x, update, start, op.axis, allow_negative_indices=False)
