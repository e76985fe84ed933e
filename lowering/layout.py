"""Ops that move elements."""

import jax
from jax import lax

from onnx2jax import core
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
    return lax.slice(x, starts, limits, op.steps if max(op.steps, default=1) > 1 else None)


@lower.register
def _reverse(op: core.Reverse, context: Context, x: jax.Array) -> Lowered:
    return lax.rev(x, op.axes)


@lower.register
def _concat(op: core.Concat, context: Context, *xs: jax.Array) -> Lowered:
    return lax.concatenate(xs, op.axis)


@lower.register
def _pad(op: core.Pad, context: Context, x: jax.Array, value: jax.Array) -> Lowered:
    return lax.pad(x, value, [(low, high, 0) for low, high in context.pads(op.pads)])
