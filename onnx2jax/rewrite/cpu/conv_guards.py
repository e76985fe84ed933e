"""Run-time tests for the forms of a convolution that are right only on ordinary data.

Where the data fails the test, a plain form is computed in a branch, and its result is used instead.
"""

import math
from collections.abc import Callable

from onnx2jax import core
from onnx2jax.core import Value

# The limit on the ratio of the largest pixel to the smallest. In trained networks it mostly stays below 20.
_MAX_CONTRAST = 64


def guarded(is_safe: Value, fast: Value, plain: Callable[[], Value]) -> Value:
    """`fast` if `is_safe` holds for every image of the batch, and else the result of `plain`.

    The fast form stays outside the branch, where XLA fuses it with the layers around it.
    """
    everywhere = core.apply(core.InAllExamples(), core.reduce_min(is_safe))
    (other,) = core.cond(everywhere, lambda: [core.full(fast.shape, 0, fast.dtype)], lambda: [plain()])
    return core.where(everywhere, fast, other)


def is_finite(x: Value) -> Value:
    """False if `x` has a NaN or an infinity, and also if its sum overflows."""
    return abs(core.reduce_sum(core.widen(core.stop_gradient(x)))) < math.inf


def is_even(x: Value, real: tuple[slice, ...]) -> Value:
    """For each padded image, whether the pixels of its `real` part are finite, and none dwarfs another.

    A pixel's size is the root mean square of its channels. One of all zeros, as in a masked region, counts as
    having size 1.
    """
    x = core.stop_gradient(x)
    squares = core.reduce_sum(x * x, -1)[(slice(None), *real)]
    sizes = core.where(core.equal(squares, 0), x.shape[-1], squares)
    least, greatest = core.apply_many(core.Extremes(tuple(range(1, sizes.rank))), sizes)
    return greatest < least * _MAX_CONTRAST**2
