"""Float division that is correctly rounded, as `lax.div` is not once it is compiled.

XLA multiplies by the rounded reciprocal of a constant or a broadcast, merges two divisions into one, and on a
GPU divides approximately. Any of these can put 41 / 41 below 1. The quotient is a primitive of its own, so
that its guards are added after `vmap` and `grad` have run, and for the platform that it is lowered for.
"""

from collections.abc import Sequence
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnx2jax.lowering import symbolic
from onnx2jax.lowering.sharding import varying_like

_quotient = Primitive("correctly_rounded_div")


def divide(x: jax.Array, y: jax.Array) -> jax.Array:
    """The float that is nearest to x / y, for operands of one shape and type."""
    result: jax.Array = _quotient.bind(*varying_like((x, y), (x, y)))
    return result


def opaque(x: jax.Array) -> jax.Array:
    """Returns `x` unchanged, behind a step that costs nothing and that XLA's patterns do not look through."""
    return lax.reduce_precision(x, jnp.finfo(x.dtype).nexp, jnp.finfo(x.dtype).nmant)


def _as_written(x: jax.Array, y: jax.Array) -> jax.Array:
    """Divides by a select that always gives `y`, but that to XLA is neither a constant nor a broadcast.

    Its condition is that an index is negative, which LLVM knows to be false, so the select costs nothing. It
    takes two axes, since a condition on one is a broadcast. A lone element has no index to use, so it goes by
    whether `x` is NaN, in which case the divisor does not matter.
    """
    axes = [axis for axis, size in enumerate(x.shape) if size != 1]
    fixed = [axis for axis in axes if not symbolic.is_symbolic(x.shape[axis])]
    indices = (lax.broadcasted_iota(np.int32, x.shape, axis) for axis in (fixed[-2:] if fixed[1:] else axes))
    never = reduce(lax.bitwise_or, [*(index == -1 for index in indices), *([] if fixed else [x != x])])
    return opaque(lax.div(opaque(x), opaque(lax.select(never, x * y, y))))


def _in_float64(x: jax.Array, y: jax.Array) -> jax.Array:
    """Divides in float64 and rounds the quotient back, since a GPU divides only float64 exactly.

    A quotient of narrower floats lies so far from any tie that no error in float64 changes how it rounds.
    """
    if x.dtype == np.float64:
        return _as_written(x, y)
    with jax.enable_x64(True):
        wide = (lax.convert_element_type(opaque(operand), np.float64) for operand in (x, y))
        return opaque(lax.convert_element_type(lax.div(*wide), x.dtype))


def _batched(operands: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    x, y = (
        a[None] if axis is None else jnp.moveaxis(a, axis, 0) for a, axis in zip(operands, axes, strict=True)
    )
    return divide(*jnp.broadcast_arrays(x, y)), 0


_quotient.def_impl(lax.div)  # outside jit, XLA sees only two whole arrays, and has nothing to rewrite
_quotient.def_abstract_eval(lambda x, y: x)
ad.defjvp2(_quotient, lambda dx, _, x, y: divide(dx, y), lambda dy, result, x, y: divide(-dy * result, y))
ad.primitive_transposes[_quotient] = lambda g, x, y: (None if isinstance(g, ad.Zero) else divide(g, y), None)
batching.primitive_batchers[_quotient] = _batched
mlir.register_lowering(_quotient, mlir.lower_fun(_as_written, multiple_results=False))
for _platform in ("cuda", "rocm"):
    mlir.register_lowering(_quotient, mlir.lower_fun(_in_float64, multiple_results=False), _platform)
