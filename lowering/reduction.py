"""Reductions, windows and orderings."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.lowering import symbolic
from onnx2jax.lowering.context import Context, Lowered, lower
from onnx2jax.lowering.elementwise import MAXIMA_LOSE_NAN, sub_peak

_CUMULATIVE = {"sum": lax.cumsum, "prod": lax.cumprod, "max": lax.cummax, "logsumexp": lax.cumlogsumexp}


def _in_float32(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    if x.dtype in (dtypes.FLOAT16, dtypes.BFLOAT16):
        return function(x.astype(np.float32)).astype(x.dtype)
    return function(x)


def _along(axis: int, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Applies a function that combines elements along an axis and keeps the shape, even to an empty axis."""
    return symbolic.resized(_in_float32(function, symbolic.at_least_one(x, [axis])), x.shape)


def _keeping_nan(extremes: jax.Array, x: jax.Array, add_up: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Puts NaN into `extremes`, the maxima or minima of `x`, wherever one was taken over a NaN.

    `add_up` sums the same groups of elements. A sum of magnitudes is NaN only if one of them is.
    """
    if not (MAXIMA_LOSE_NAN and x.dtype in dtypes.STANDARD_FLOATS):
        return extremes
    has_nan = jnp.isnan(add_up(lax.abs(lax.stop_gradient(x))))
    return lax.select(has_nan, lax.full_like(extremes, np.nan), extremes)


@lower.register
def _reduce(op: core.Reduce, context: Context, x: jax.Array) -> Lowered:
    if any(x.shape[axis] == 0 for axis in op.axes):
        return lax.full(core.without(x.shape, op.axes), core.identity_of(op.name, x.dtype), x.dtype)
    if x.dtype == dtypes.BOOL:
        return (lax.reduce_or if op.name == "max" else lax.reduce_and)(x, op.axes)
    y = _in_float32(lambda x: getattr(lax, f"reduce_{op.name}")(x, op.axes), x)
    if op.name in ("sum", "prod") or isinstance(op, core.Peak):
        return y
    return _keeping_nan(y, x, lambda x: lax.reduce_sum(x, op.axes))


@lower.register
def _extremes(op: core.Extremes, context: Context, x: jax.Array) -> Lowered:
    starts = np.array(np.inf, x.dtype), np.array(-np.inf, x.dtype)
    results: Sequence[jax.Array] = lax.reduce(
        (lax.stop_gradient(x),) * 2, starts, lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), op.axes
    )
    return results


@lower.register
def _arg_reduce(op: core.ArgReduce, context: Context, x: jax.Array) -> Lowered:
    x = symbolic.at_least_one(x, [op.axis])
    return (lax.argmax if op.name == "max" else lax.argmin)(x, op.axis, context.dtype(op.dtype))


@lower.register
def _cumulative(op: core.Cumulative, context: Context, x: jax.Array) -> Lowered:
    def run(name: str, x: jax.Array) -> jax.Array:
        return _along(op.axis, lambda x: _CUMULATIVE[name](x, op.axis, op.reverse), x)

    return _keeping_nan(run("max", x), x, partial(run, "sum")) if op.name == "max" else run(op.name, x)


@lower.register
def _reduce_window(op: core.ReduceWindow, context: Context, x: jax.Array) -> Lowered:
    pads = context.pads(op.pads)
    if op.name == "max" and max(op.dilations) > 1:
        return _dilated_max(op, pads, x)

    def slide(name: core.ReduceName, x: jax.Array) -> jax.Array:
        start = np.array(core.identity_of(name, x.dtype), x.dtype)
        combine = lax.add if name == "sum" else lax.max
        result: jax.Array = lax.reduce_window(
            x, start, combine, op.window, op.strides, pads, None, op.dilations
        )
        return result

    add_up = partial(slide, "sum")
    return _in_float32(add_up, x) if op.name == "sum" else _keeping_nan(slide("max", x), x, add_up)


def _dilated_max(op: core.ReduceWindow, pads: Sequence[tuple[int, int]], x: jax.Array) -> jax.Array:
    """The maximum of a dilated window, taken over slices, since JAX cannot transpose the window's own.

    It goes an axis at a time. With the last axis first, the gradient goes to the first of equal elements, as
    it does without dilation.
    """
    x = lax.pad(x, np.array(core.identity_of("max", x.dtype), x.dtype), [(*pair, 0) for pair in pads])
    for axis in reversed(range(x.ndim)):
        offsets = range(0, op.window[axis] * op.dilations[axis], op.dilations[axis])
        span = jax.core.max_dim(x.shape[axis] - offsets[-1], 0)
        starts = (jax.core.min_dim(offset, x.shape[axis]) for offset in offsets)
        taps = [lax.slice_in_dim(x, start, start + span, op.strides[axis], axis) for start in starts]
        x = reduce(lambda a, b: lax.select((a >= b) | (a != a), a, b), taps)
    return x


def _below_peak(x: jax.Array, axis: int) -> jax.Array:
    return sub_peak(x, jnp.max(lax.stop_gradient(x), axis, keepdims=True))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def _plain_softmax(x: jax.Array, axis: int) -> jax.Array:
    powers = jnp.exp(_below_peak(x, axis))
    return powers / jnp.sum(powers, axis, keepdims=True)


@_plain_softmax.defjvp
def _plain_softmax_jvp(
    axis: int, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The derivative of a softmax, which is 0 for a fully masked row.

    Such a row is NaN, which exported attention replaces with zeros.
    """
    y, change = _plain_softmax(primals[0], axis), tangents[0]
    shares = jnp.where(jnp.isnan(y), 0, y)
    return y, shares * (change - jnp.sum(shares * change, axis, keepdims=True))


def _log_softmax(x: jax.Array, axis: int) -> jax.Array:
    """A log-softmax that keeps the largest term, 1, out of the sum, where it would round small ones away."""
    shifted = _below_peak(x, axis)
    peak = jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)
    return shifted - jnp.log1p(jnp.sum(jnp.exp(shifted) - peak, axis, keepdims=True))


@lower.register
def _softmax(op: core.Softmax, context: Context, x: jax.Array) -> Lowered:
    if 0 in x.shape:
        return x
    return _along(op.axis, lambda x: (_log_softmax if op.log else _plain_softmax)(x, op.axis), x)


@lower.register
def _sort(op: core.Sort, context: Context, *xs: jax.Array) -> Lowered:
    return lax.sort(xs, op.axis, is_stable=True, num_keys=op.keys)


@lower.register
def _top_k(op: core.TopK, context: Context, x: jax.Array) -> Lowered:
    # `lax.top_k` ranks -0 below 0 and a negative NaN below all, so both are made positive first.
    ranked = jnp.where(x == 0, 0, jnp.where(x != x, np.nan, x)) if dtypes.is_float(x.dtype) else x
    _, indices = lax.top_k(lax.stop_gradient(ranked), context.length(op.k))
    values = jnp.take_along_axis(x, indices, -1, mode="promise_in_bounds")
    return values, indices.astype(context.dtype(op.dtype))


@jax.custom_batching.custom_vmap
def _in_all_examples(holds: jax.Array) -> jax.Array:
    return holds


@_in_all_examples.def_vmap
def _over_examples(size: int, is_mapped: Sequence[bool], holds: jax.Array) -> tuple[jax.Array, bool]:
    return _in_all_examples(holds.all()), False


@lower.register
def _unmapped(op: core.InAllExamples, context: Context, holds: jax.Array) -> Lowered:
    result: jax.Array = _in_all_examples(holds)
    return result
