"""Ops that move elements."""

import jax
from jax import lax

from onnx2jax import core
from onnx2jax.lowering import symbolic
from onnx2jax.lowering.context import Context, Lowered, lower


@lower.register
def _reshape(op: core.Reshape, context: Context, x: jax.Array) -> Lowered:
    return lax.reshape(x, context.shape(op.shape))


@lower.register
def _transpose(op: core.Transpose, context: Context, x: jax.Array) -> Lowered:
    return lax.transpose(x, op.perm)


@lower.register
def _broadcast(op: core.Broadcast, context: Context, x: jax.Array) -> Lowered:
    return lax.broadcast_in_dim(x, context.shape(op.shape), op.axes)


@lower.register
def _slice(op: core.Slice, context: Context, x: jax.Array) -> Lowered:
    starts, sizes = context.shape(op.starts), context.shape(op.sizes)
    if 0 in sizes:
        return lax.full(sizes, 0, x.dtype)
    limits = [
        start + (size - 1) * step + 1 for start, size, step in zip(starts, sizes, op.steps, strict=True)
    ]
    steps = op.steps if max(op.steps, default=1) > 1 else None
    if all(map(symbolic.at_most, (*starts, *limits), (*limits, *x.shape))):
        return lax.slice(x, starts, limits, steps)
    # JAX cannot prove what `lax.slice` asks of these symbolic sizes. Negative padding crops without it.
    spans = [size * step for size, step in zip(sizes, op.steps, strict=True)]
    crops = [(-start, start + span - n, 0) for start, span, n in zip(starts, spans, x.shape, strict=True)]
    return lax.slice(lax.pad(x, lax.full((), 0, x.dtype), crops), (0,) * x.ndim, spans, steps)


@lower.register
def _reverse(op: core.Reverse, context: Context, x: jax.Array) -> Lowered:
    return lax.rev(x, op.axes)


@lower.register
def _concat(op: core.Concat, context: Context, *xs: jax.Array) -> Lowered:
    return lax.concatenate(xs, op.axis)


@lower.register
def _pad(op: core.Pad, context: Context, x: jax.Array, value: jax.Array) -> Lowered:
    return lax.pad(x, value, [(low, high, 0) for low, high in context.pads(op.pads)])
