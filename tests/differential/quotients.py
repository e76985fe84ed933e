"""Cases of whole quotients and means before a step, which shows an error in their last bit."""

import numpy as np

from tests.differential.case import exclude, onnx_type

# A product by the rounded reciprocal of one of these misses some whole quotients.
_DIVISORS = (7, 41, 47, 55, 60, 61, 82, 97, 107, 110)


def _wholes(c, shape):
    return c.rng.integers(-30, 31, shape).astype(np.float32)


def _step(c, quotient, wholes):
    """Ends the case with an operator that jumps where `quotient` crosses `wholes`, which it must equal."""
    name = c.pick("Floor", "Ceil", "Cast", "Equal", "Less", "Greater", "Sign", "Mod", "ArgMax")
    exclude(name == "Equal" and c.opset < 11, "it takes no floats")
    exclude(name == "ArgMax" and not (wholes.ndim and wholes.size), "an empty axis has no extreme")
    if name in ("Sign", "ArgMax"):
        c.node(name, c.node("Sub", quotient, wholes), axis=wholes.ndim - 1)
    elif name == "Mod":
        c.node(name, quotient, np.float32(1), fmod=1)
    else:
        c.node(name, quotient, wholes if c.schema(name).max_input > 1 else None, to=onnx_type("int32"))


def whole_quotient(c):
    wholes = _wholes(c, c.shape())
    divisors = [
        c.rng.choice(np.float32(_DIVISORS), c.stretchable(wholes.shape)) for _ in range(c.between(1, 2))
    ]
    quotient = wholes
    for divisor in divisors:
        quotient = np.asarray(quotient * divisor)
    for divisor in divisors:
        quotient = c.node("Div", quotient, divisor)
    _step(c, quotient, wholes)


def whole_mean(c):
    name = c.pick("ReduceMean", "GlobalAveragePool", "AveragePool")
    wholes, count = _wholes(c, [*c.several(2, 1, 4), 1]), c.pick(*_DIVISORS)
    x = np.repeat(wholes, count, 2)
    axes = c.sizes([2]) if c.schema(name).max_input > 1 else None
    _step(c, c.node(name, x, axes, axes=[2], kernel_shape=[count]), wholes)


def quantized_tie(c):
    """Each quotient lies halfway between two codes."""
    scale = np.float32(c.pick(*_DIVISORS))
    c.node("QuantizeLinear", (_wholes(c, c.shape(1)) + 30.5) * scale, scale)


FAMILIES = {"whole quotients": (whole_quotient, whole_quotient, whole_mean, whole_mean, quantized_tie)}
