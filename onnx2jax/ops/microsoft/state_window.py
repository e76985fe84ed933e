"""The attribute `state_window`: a state with a leading axis, which holds it after each of the last tokens."""

from collections.abc import Callable

from onnx2jax import core
from onnx2jax.core import Shape, Size, Value
from onnx2jax.core.dtypes import DType


def latest_state(past_state: Value | None, window: int, shape: Shape, dtype: DType) -> Value:
    """The state to start from, which is zero if none is given."""
    core.check_choice("state_window", window, range(9))
    if past_state is None:
        return core.full(shape, 0, dtype)
    core.check_shape("past_state", past_state, (window, *shape) if window else shape)
    return past_state[window - 1] if window else past_state


def windowed(state_before: Callable[[int], Value], window: int, length: Size) -> Value:
    """The present state: the states after each of the last `window` tokens, or just the last if it is 0.

    `state_before(n)` is the state without the last n of `length` tokens. A slot before the first token is
    zero.
    """
    if not window:
        return state_before(0)
    earlier = [core.where(core.constant(length) > n, state_before(n), 0) for n in range(window - 1, 0, -1)]
    return core.stack([*earlier, state_before(0)])
