"""Elementwise ops."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax import core
from onnx2jax.core import UnsupportedError, dtypes
from onnx2jax.lowering import sub_byte, types
from onnx2jax.lowering.context import Context, Lowered, lower
from onnx2jax.lowering.division import divide, opaque
from onnx2jax.lowering.sharding import varying_like

# On a CPU, older versions of XLA hand a large reduction, with the elementwise steps around it, to a library.
# Its maximum and minimum return their second operand if either is NaN.
MAXIMA_LOSE_NAN = jax.__version_info__ < (0, 12)


@jax.custom_jvp
def _pow(x: jax.Array, y: jax.Array) -> jax.Array:
    """A power whose exponent gets a gradient of 0 from a negative base, where `lax.pow` gives it NaN."""
    return lax.pow(x, y)


_pow.defjvps(
    lambda dx, _, x, y: dx * y * _pow(x, jnp.where(y == 0, 1, y - 1)),
    lambda dy, result, x, _: dy * jnp.where(x > 0, result, 0) * jnp.log(jnp.where(x > 0, x, 1)),
)


@jax.custom_jvp
def sub_peak(x: jax.Array, peak: jax.Array) -> jax.Array:
    """Subtracts from `x` its own maximum, with a result of exactly 0 at the peak.

    XLA would fuse a plain subtraction with a product that made `x`, and skip the rounding that `peak` had.
    Near 1e10 that leaves hundreds where 0 belongs, and `exp` overflows. The minimum forces the rounding, and
    has `x` second so that it keeps a NaN even where `MAXIMA_LOSE_NAN`.
    """
    return jnp.minimum(peak, x) - peak


@sub_peak.defjvp
def _sub_peak_jvp(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Differentiates `sub_peak` by `x` alone.

    A row that is all -inf stays so here, rather than turn NaN, so that its exponentials are 0.
    """
    x, peak = primals
    return sub_peak(x, jnp.where(peak == -jnp.inf, 0, peak)), tangents[0]


def _shift_right(x: jax.Array, y: jax.Array) -> jax.Array:
    return (lax.shift_right_arithmetic if dtypes.is_signed(x.dtype) else lax.shift_right_logical)(x, y)


def _divided(name: str, x: jax.Array, y: jax.Array) -> jax.Array:
    """A quotient or a remainder. An integer over 0 gives a quotient with all bits set, and `x` as remainder.

    That is what XLA defines. It is spelled out because XLA on JAX 0.10 kills the process when it folds such a
    division of constants.
    """
    if name == "div" and x.dtype in dtypes.STANDARD_FLOATS:
        return divide(x, y)
    plain: Callable[[jax.Array, jax.Array], jax.Array] = getattr(lax, name)
    if not dtypes.is_integer(x.dtype):
        return plain(x, y)
    is_zero = lax.eq(y, lax.full_like(y, 0))
    result = plain(x, lax.select(is_zero, lax.full_like(y, 1), y))
    return lax.select(is_zero, x if name == "rem" else ~lax.full_like(x, 0), result)


def _extreme(pick: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, y: jax.Array) -> jax.Array:
    """An elementwise maximum or minimum, kept out of the library kernels that would lose a NaN."""
    if MAXIMA_LOSE_NAN and x.dtype in dtypes.STANDARD_FLOATS:
        return opaque(pick(opaque(x), opaque(y)))
    return pick(x, y)


def _pinned(x: jax.Array) -> jax.Array:
    """Makes XLA keep the rounding of a float that was just narrowed, which a GPU skips if a widening follows.

    It adds a `reduce_precision` to the precision that `x` has already. That changes nothing, and XLA drops it
    only after the last of its passes that skip conversions. It assumes a type with infinities, which most
    8-bit floats lack, so those get a barrier instead.
    """
    if x.dtype not in dtypes.STANDARD_FLOATS:
        stored: jax.Array = lax.optimization_barrier(x)
        return stored
    return opaque(x)


# An op that is not listed here is lowered to the function of its name in `lax`.
_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "abs": jnp.abs,
    "neg": lax.neg,
    "not": lax.bitwise_not,
    "round": lambda x: lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN),
    "rounded": lambda x: _pinned(x) if x.dtype in dtypes.HALF_FLOATS else x,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
    "xor": lax.bitwise_xor,
    "div": partial(_divided, "div"),
    "approximate_div": lax.div,
    "rem": partial(_divided, "rem"),
    "max": partial(_extreme, lax.max),
    "min": partial(_extreme, lax.min),
    "pow": _pow,
    "logaddexp": jnp.logaddexp,
    "shift_right": _shift_right,
    "sub_peak": lambda x, peak: sub_peak(x, lax.stop_gradient(peak)),
}


@lower.register(core.Unary)
@lower.register(core.Binary)
@lower.register(core.Compare)
def _named(op: core.Unary | core.Binary | core.Compare, context: Context, *operands: jax.Array) -> Lowered:
    function: Callable[..., jax.Array] = _FUNCTIONS.get(op.name) or getattr(lax, op.name)
    return function(*operands)


@lower.register
def _integer_pow(op: core.IntegerPow, context: Context, x: jax.Array) -> Lowered:
    return lax.integer_pow(x, op.exponent)


@lower.register
def _select(op: core.Select, context: Context, condition: jax.Array, a: jax.Array, b: jax.Array) -> Lowered:
    return lax.select(condition, a, b)


@lower.register
def _spare_rows(op: core.SpareRows, context: Context, y: jax.Array, is_real: jax.Array) -> Lowered:
    return y


@lower.register
def _convert(op: core.Convert, context: Context, x: jax.Array) -> Lowered:
    if op.dtype in sub_byte.CARRIERS:
        return sub_byte.convert(x, op.dtype)
    y = types.convert(x, context.dtype(op.dtype))
    narrows = dtypes.is_float(x.dtype) and dtypes.is_float(y.dtype) and y.dtype.itemsize < x.dtype.itemsize
    return _pinned(y) if narrows and y.dtype not in dtypes.HALF_FLOATS else y  # "rounded" pins 16 bits


@jax.custom_jvp
def _borrow_gradient(y: jax.Array, surrogate: jax.Array) -> jax.Array:
    return y


@_borrow_gradient.defjvp
def _borrow_gradient_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _borrow_gradient(*primals), tangents[1]


@lower.register
def _with_gradient(op: core.WithGradient, context: Context, y: jax.Array, surrogate: jax.Array) -> Lowered:
    """Returns `y` with the surrogate's gradient.

    A quantized tensor that still has a surrogate here is an output, and gets no gradient.
    """
    y = lax.stop_gradient(y)
    return (
        _borrow_gradient(*varying_like((y, surrogate), (y, surrogate))) if y.dtype == surrogate.dtype else y
    )


@lower.register
def _bitcast(op: core.Bitcast, context: Context, x: jax.Array) -> Lowered:
    if op.dtype in sub_byte.CARRIERS:
        return sub_byte.bitcast(x, op.dtype)
    if x.dtype == dtypes.FLOAT64 and op.dtype.itemsize == 4:  # a float32 that `float_type` has widened
        x = types.convert(x, dtypes.FLOAT32)
    if x.dtype.itemsize != op.dtype.itemsize:
        raise UnsupportedError(f"cannot reinterpret bits that are held as {x.dtype}: load without dtype=")
    return types.convert(x.view(op.dtype), context.dtype(op.dtype))


@lower.register
def _barrier(op: core.Barrier, context: Context, x: jax.Array) -> Lowered:
    result: jax.Array = lax.optimization_barrier(x)
    return result
