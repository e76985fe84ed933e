"""The activations that recurrent and fused operators choose by name."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.ops.elementwise import activation
from onnx2jax.ops.withdrawn import affine, parametric_softplus, scaled_tanh


@dataclass(frozen=True)
class NamedActivation:
    """An activation function, which takes a tensor, and any of `parameters` as keywords."""

    function: Callable[..., Value]
    parameters: tuple[str, ...] = ()


def _clip(x: Value, *, alpha: float = -math.inf, beta: float = math.inf) -> Value:
    return core.clip(x, alpha, beta)


_ACTIVATIONS = {
    "Affine": NamedActivation(affine, ("alpha", "beta")),
    "Celu": NamedActivation(activation.celu, ("alpha",)),
    "Clip": NamedActivation(_clip, ("alpha", "beta")),
    "Elu": NamedActivation(activation.elu, ("alpha",)),
    "HardSigmoid": NamedActivation(activation.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": NamedActivation(activation.hard_swish),
    "LeakyRelu": NamedActivation(activation.leaky_relu, ("alpha",)),
    "ParametricSoftplus": NamedActivation(
        partial(parametric_softplus, alpha=1.0, beta=1.0), ("alpha", "beta")
    ),
    "Relu": NamedActivation(activation.relu),
    "ScaledTanh": NamedActivation(partial(scaled_tanh, alpha=1.0, beta=1.0), ("alpha", "beta")),
    "Selu": NamedActivation(activation.selu, ("alpha", "gamma")),
    "Sigmoid": NamedActivation(activation.sigmoid),
    "Softplus": NamedActivation(activation.softplus),
    "Softsign": NamedActivation(activation.softsign),
    "Tanh": NamedActivation(core.tanh),
    "ThresholdedRelu": NamedActivation(activation.thresholded_relu, ("alpha",)),
}


def find_activation(name: str) -> NamedActivation:
    """Looks up an activation by its name in any letter case, as ONNX Runtime's recurrent operators do."""
    spelled = next((known for known in _ACTIVATIONS if known.lower() == name.lower()), name)
    core.check_choice("an activation", spelled, _ACTIVATIONS)
    return _ACTIVATIONS[spelled]
