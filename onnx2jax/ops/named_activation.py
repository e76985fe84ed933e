"""The activations that recurrent and fused operators choose by name."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.ops import activation


@dataclass(frozen=True)
class NamedActivation:
    """`function` takes a tensor, and any of `parameters` as keywords."""

    function: Callable[..., Value]
    parameters: tuple[str, ...] = ()


def _affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return alpha * x + beta


def _clip(x: Value, *, alpha: float = -math.inf, beta: float = math.inf) -> Value:
    return core.clip(x, alpha, beta)


def _parametric_softplus(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * activation.softplus(beta * x)


def _scaled_tanh(x: Value, *, alpha: float = 1.0, beta: float = 1.0) -> Value:
    return alpha * core.tanh(beta * x)


_ACTIVATIONS = {
    "Affine": NamedActivation(_affine, ("alpha", "beta")),
    "Celu": NamedActivation(activation.celu, ("alpha",)),
    "Clip": NamedActivation(_clip, ("alpha", "beta")),
    "Elu": NamedActivation(activation.elu, ("alpha",)),
    "HardSigmoid": NamedActivation(activation.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": NamedActivation(activation.hard_swish),
    "LeakyRelu": NamedActivation(activation.leaky_relu, ("alpha",)),
    "ParametricSoftplus": NamedActivation(_parametric_softplus, ("alpha", "beta")),
    "Relu": NamedActivation(activation.relu),
    "ScaledTanh": NamedActivation(_scaled_tanh, ("alpha", "beta")),
    "Selu": NamedActivation(activation.selu, ("alpha", "gamma")),
    "Sigmoid": NamedActivation(activation.sigmoid),
    "Softplus": NamedActivation(activation.softplus),
    "Softsign": NamedActivation(activation.softsign),
    "Tanh": NamedActivation(core.tanh),
    "ThresholdedRelu": NamedActivation(activation.thresholded_relu, ("alpha",)),
}


def find_activation(name: str) -> NamedActivation:
    """In any letter case, as ONNX Runtime's recurrent operators allow."""
    spelled = next((known for known in _ACTIVATIONS if known.lower() == name.lower()), name)
    core.check_choice("an activation", spelled, _ACTIVATIONS)
    return _ACTIVATIONS[spelled]
