"""Branches, loops, and calls of other JAX code."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from onnx2jax import core
from onnx2jax.lowering import types
from onnx2jax.lowering.context import Context, Lowered, evaluate, lower
from onnx2jax.lowering.sharding import varying_like

Arrays = list[jax.Array]


@lower.register
def _cond(op: core.Cond, context: Context, predicate: jax.Array, *outer: jax.Array) -> Lowered:
    def branch(graph: core.Graph, outer: Sequence[jax.Array]) -> Arrays:
        return varying_like(evaluate(graph, context, outer), (predicate, *outer))

    results: Arrays = lax.cond(predicate, partial(branch, op.if_true), partial(branch, op.if_false), outer)
    return results


@lower.register
def _while(op: core.While, context: Context, *operands: jax.Array) -> Lowered:
    count = len(op.body.outputs)

    def step(state: Arrays) -> Arrays:
        return varying_like(evaluate(op.body, context, [*state, *operands[count:]]), state)

    return lax.while_loop(lambda state: state[0], step, varying_like(operands[:count], operands))


@lower.register
def _scan(op: core.Scan, context: Context, *operands: jax.Array) -> Lowered:
    end = op.carries + op.scanned

    def step(state: Arrays, slices: Sequence[jax.Array]) -> tuple[Arrays, Arrays]:
        results = evaluate(op.body, context, [*state, *slices[1:], *operands[end:]])
        return varying_like(results[: op.carries], state), results[op.carries :]

    state, xs = varying_like(operands[: op.carries], operands), operands[op.carries : end]
    trips = jnp.zeros((context.length(op.length), 0), bool)  # the keyword `length` refuses a symbolic size
    state, stacked = lax.scan(
        jax.checkpoint(step, prevent_cse=False) if op.recompute else step,
        state,
        [trips, *xs],
        reverse=op.reverse,
    )
    return [*state, *stacked]


@lower.register
def _grad(op: core.Grad, context: Context, *operands: jax.Array) -> Lowered:
    def total(xs: Sequence[jax.Array]) -> jax.Array:
        return evaluate(op.body, context, [*xs, *operands[op.count :]])[0].sum()

    results: Sequence[jax.Array] = jax.grad(total)(operands[: op.count])
    return results


@lower.register
def _composite(op: core.Composite, context: Context, *operands: jax.Array) -> Lowered:
    return evaluate(op.body, context, operands)


@lower.register
def _bilinear(op: core.Bilinear, context: Context, y: jax.Array, a: jax.Array, b: jax.Array) -> Lowered:
    """Returns `y`, with derivatives that come from the op's gradient graphs.

    The tangent is the linear transpose of each gradient. So forward mode works, and reverse mode, which
    transposes it again, gets the gradient graph back.
    """

    @jax.custom_jvp
    def product(y: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
        return y

    def tangent(gradient: core.Graph, y: jax.Array, other: jax.Array, change: jax.Array) -> jax.Array:
        result: jax.Array = jax.linear_transpose(lambda g: evaluate(gradient, context, [g, other])[0], y)(
            change
        )[0]
        return result

    @partial(product.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[jax.Array], changes: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y, a, b = primals
        sides = ((op.by_first, b, changes[1]), (op.by_second, a, changes[2]))
        terms = [
            tangent(build(), y, other, d) for build, other, d in sides if not isinstance(d, SymbolicZero)
        ]
        return product(y, a, b), sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)

    return product(lax.stop_gradient(y), *varying_like((a, b), [y]))


@lower.register
def _custom(op: core.Custom, context: Context, *operands: jax.Array) -> Lowered:
    results = zip(op.function(*operands), op.results, strict=True)
    return [types.enter(cast(ArrayLike, array), context.dtype(type_.dtype)) for array, type_ in results]


@lower.register
def _float32_output(op: core.Float32Output, context: Context, x: jax.Array) -> Lowered:
    return types.convert(x, np.dtype(np.complex64 if x.dtype.kind == "c" else np.float32))
