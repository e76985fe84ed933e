"""One step of an optimizer, from the training domain.

The inputs are a rate, a step count, all tensors, all their gradients, and then each kind of state for
all tensors. The outputs are the new tensors, then the new states in the same order.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value
from onnx2jax.ops.registry import TRAINING, Fixed, operator


def _update_each(
    update: Callable[..., Sequence[Value]],
    rate: Value,
    count: Value,
    inputs: Sequence[Value],
    states: int,
    norm_coefficient: float,
) -> list[Value]:
    """Calls `update(rate, count, tensor, gradient, *states)`, all in the tensor's type, with decay added."""
    tensors, rest = divmod(len(inputs), 2 + states)
    if rest or not tensors:
        raise InvalidModelError(f"{len(inputs)} inputs follow R and T, but each tensor needs {2 + states}")
    results = []
    for i in range(tensors):
        x, gradient, *state = inputs[i::tensors]
        scalars = (core.convert(core.reshape(scalar, ()), x.dtype) for scalar in (rate, count))
        results.append(update(*scalars, x, norm_coefficient * x + gradient, *state))
    return [y for kind in zip(*results, strict=True) for y in kind]


@operator("Adagrad", domain=TRAINING)
def adagrad(
    rate: Fixed,
    count: Value,
    *inputs: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> list[Value]:
    def update(r: Value, t: Value, x: Value, g: Value, squares: Value) -> list[Value]:
        squares = squares + g * g
        return [x - r / (1 + t * decay_factor) * g / (core.sqrt(squares) + epsilon), squares]

    return _update_each(update, rate, count, inputs, 1, norm_coefficient)


def _filled(decay: float, steps: Value) -> Value:
    """Adam's bias correction, 1 - decay**steps, without cancellation when `decay` is near 1."""
    return -core.unary("expm1", steps * core.log(core.constant(decay, steps.dtype)))


@operator("Adam", domain=TRAINING)
def adam(
    rate: Fixed,
    count: Value,
    *inputs: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> list[Value]:
    alpha, beta = (float(np.float32(decay)) for decay in (alpha, beta))  # the defaults are float32 too

    def update(r: Value, t: Value, x: Value, g: Value, mean: Value, squares: Value) -> list[Value]:
        mean, squares = alpha * mean + (1 - alpha) * g, beta * squares + (1 - beta) * g * g
        steps = core.maximum(t, 1)
        r = r * core.where(t > 0, core.sqrt(_filled(beta, steps)) / _filled(alpha, steps), 1)
        x = x - r * mean / (core.sqrt(squares) + epsilon)
        return [(1 - norm_coefficient_post) * x, mean, squares]

    return _update_each(update, rate, count, inputs, 2, norm_coefficient)


@operator("Momentum", domain=TRAINING)
def momentum(
    rate: Fixed, count: Value, *inputs: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> list[Value]:
    core.check_choice("mode", mode, ("standard", "nesterov"))

    def update(r: Value, t: Value, x: Value, g: Value, velocity: Value) -> list[Value]:
        velocity = alpha * velocity + core.where(t > 0, beta * g, g)
        return [x - r * (g + alpha * velocity if mode == "nesterov" else velocity), velocity]

    return _update_each(update, rate, count, inputs, 1, norm_coefficient)
