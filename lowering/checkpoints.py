"""Parts of a graph whose derivatives keep less than JAX would."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.lowering.context import Context, Lowered, evaluate, lower
from onnx2jax.lowering.deferred import Arrays, replacing
from onnx2jax.lowering.sharding import varying_like

KEEPS_BARRIERS = jax.__version_info__ >= (0, 12)  # before it, XLA on a CPU drops them too early
_SMALL = 2**14  # elements; a smaller value, such as a normalisation's statistics, is kept as it is


@lower.register
def _checkpoint(op: core.Checkpoint, context: Context, *operands: jax.Array) -> Lowered:
    body = partial(evaluate, op.body, context)
    again: Callable[[Arrays], Arrays] = jax.checkpoint(body, policy=op.remat.policy, prevent_cse=op.is_fenced)
    if KEEPS_BARRIERS or not op.is_fenced:
        return again(operands)

    def zeros(operands: Arrays) -> Arrays:
        shapes = ((context.shape(y.shape), context.dtype(y.dtype)) for y in op.body.outputs)
        return varying_like([jnp.zeros(*shape) for shape in shapes], operands)

    # XLA moves nothing out of a branch, so this one does what its barriers do not.
    taken = jax.lax.optimization_barrier(np.True_)
    results: Arrays = jax.lax.cond(taken, lambda xs: varying_like(again(xs), xs), zeros, operands)
    return results


@lower.register
def _half_residuals(op: core.HalfResiduals, context: Context, *operands: jax.Array) -> Lowered:
    body: Callable[[Arrays], Arrays] = partial(evaluate, op.body, context)
    function = jax.custom_jvp(body)
    function.defjvp(partial(_jvp_from_halves, body), symbolic_zeros=True)
    return function(list(operands))


def _jvp_from_halves(
    body: Callable[[Arrays], Arrays], primals: tuple[Arrays], tangents: tuple[Arrays]
) -> tuple[Arrays, Arrays]:
    """Rounds the large factors of the derivative to bfloat16, which has the range of float32.

    They are widened under a checkpoint, so that the backward pass does it.
    """
    (operands,), (changes,) = primals, tangents
    moving = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]
    point = [operands[i] for i in moving]
    results, derivative = jax.linearize(lambda xs: body(replacing(operands, moving, xs)), point)
    factors, tree = jax.tree.flatten(derivative)
    given = set(map(id, operands))
    large = [i for i, x in enumerate(factors) if id(x) not in given and _is_large(x)]

    def widened(kept: Sequence[jax.Array], changes: Arrays) -> Arrays:
        wide = replacing(kept, large, [kept[i].astype(dtypes.FLOAT32) for i in large])
        moved: Arrays = jax.tree.unflatten(tree, wide)(changes)
        return moved

    halves = [_in_bfloat16(factors[i]) for i in large]
    return results, jax.checkpoint(widened)(replacing(factors, large, halves), [changes[i] for i in moving])


def _is_large(x: jax.Array) -> bool:
    return jnp.result_type(x) == dtypes.FLOAT32 and isinstance(size := jnp.size(x), int) and size >= _SMALL


def _in_bfloat16(x: jax.Array) -> jax.Array:
    """Rounds `x`. A finite number stays finite."""
    return jnp.where(jnp.isinf(x), x, jnp.clip(x, *dtypes.finite_range(dtypes.BFLOAT16))).astype(jnp.bfloat16)
