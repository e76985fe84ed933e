"""Branches, loops, and calls of other JAX code."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import core
from onnx2jax.lowering import types
from onnx2jax.lowering.context import Context, Lowered, evaluate, lower

Arrays = list[jax.Array]


@lower.register
def _cond(op: core.Cond, context: Context, predicate: jax.Array, *outer: jax.Array) -> Lowered:
    branches = (partial(evaluate, graph, context) for graph in (op.if_true, op.if_false))
    results: Arrays = lax.cond(predicate, *branches, outer)
    return results


@lower.register
def _while(op: core.While, context: Context, *operands: jax.Array) -> Lowered:
    count = len(op.body.outputs)

    def step(state: Arrays) -> Arrays:
        return evaluate(op.body, context, [*state, *operands[count:]])

    return lax.while_loop(lambda state: state[0], step, list(operands[:count]))


@lower.register
def _scan(op: core.Scan, context: Context, *operands: jax.Array) -> Lowered:
    end = op.carries + op.scanned

    def step(state: Arrays, slices: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        results = evaluate(op.body, context, [*state, *slices, *operands[end:]])
        return results[: op.carries], results[op.carries :]

    state, xs = list(operands[: op.carries]), operands[op.carries : end]
    state, stacked = lax.scan(step, state, xs, context.size(op.length), op.reverse)
    return [*state, *stacked]


@lower.register
def _grad(op: core.Grad, context: Context, *operands: jax.Array) -> Lowered:
    def total(xs: Sequence[jax.Array]) -> jax.Array:
        return evaluate(op.body, context, [*xs, *operands[op.count :]])[0].sum()

    results: Sequence[jax.Array] = jax.grad(total)(operands[: op.count])
    return results


@lower.register
def _custom(op: core.Custom, context: Context, *operands: jax.Array) -> Lowered:
    results = zip(op.function(*operands), op.results, strict=True)
    return [types.convert(jnp.asarray(array), context.dtype(type_.dtype)) for array, type_ in results]
