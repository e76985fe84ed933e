"""Activation functions. No branch that is not taken can overflow into a gradient."""

import math

from onnx2jax import core
from onnx2jax.core import Value, dtypes
from onnx2jax.ops.registry import MICROSOFT, operator


@operator("Relu")
def relu(x: Value) -> Value:
    """Uses a select, not a maximum, so that the slope at 0 is 0, as in PyTorch and `jax.nn`."""
    return core.where(x <= 0, 0, x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return core.where(x <= 0, x * alpha, x)


@operator("PRelu", since=7)
def prelu(x: Value, slope: Value) -> Value:
    return core.where(x <= 0, x * core.broadcast_to(slope, x.shape), x)


@operator("PRelu")
def prelu_1(x: Value, slope: Value) -> Value:
    """Before opset 7, a vector of slopes has one for each channel."""
    return prelu(x, core.along(slope, 1, x.rank) if slope.rank == 1 and x.rank > 1 else slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return core.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    positive = x > 0
    return core.where(positive, x, alpha * core.unary("expm1", core.where(positive, 0, x)))


@operator("Celu", since=12)
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    positive = x > 0
    return core.where(positive, x, alpha * core.unary("expm1", core.where(positive, 0, x) / alpha))


@operator("Selu", since=6)
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return gamma * elu(x, alpha=alpha)


@operator("Selu")
def selu_1(x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return selu(x, alpha=alpha, gamma=gamma)


@operator("Sigmoid")
def sigmoid(x: Value) -> Value:
    return core.convert(core.sigmoid(core.widen(x)), x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return core.clip(x * alpha + beta, 0, 1)


@operator("HardSwish", since=14)
def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@operator("Softplus")
def softplus(x: Value) -> Value:
    return core.binary("logaddexp", x, 0)


@operator("Softsign")
def softsign(x: Value) -> Value:
    return x / (1 + abs(x))


@operator("Mish", since=18)
def mish(x: Value) -> Value:
    return x * core.tanh(softplus(x))


@operator("Shrink", since=9)
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if dtypes.is_float(x.dtype) else core.convert(x, dtypes.FLOAT64)
    return core.convert(
        core.where(wide < -lambd, wide + bias, core.where(wide > lambd, wide - bias, 0)), x.dtype
    )


@operator("Swish", since=24)
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(x if alpha == 1 else x * alpha)


@operator("Gelu", since=20)
def gelu(x: Value, *, approximate: str = "none") -> Value:
    """Computes in at least float32, since 1 + erf(x) loses its digits for negative x."""
    core.check_choice("approximate", approximate, ("none", "tanh"))
    wide = core.widen(x)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel
        gate = core.sigmoid(math.sqrt(8 / math.pi) * (wide + 0.044715 * core.integer_pow(wide, 3)))
    else:
        gate = 0.5 * (1 + core.unary("erf", wide * math.sqrt(0.5)))
    return core.composite(core.Gelu(approximate == "tanh"), core.convert(wide * gate, x.dtype), [x])


@operator("SwiGLU", since=28)
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    core.check_shape("the second input", x, gate.shape)
    return swish(gate, alpha=alpha) * x


@operator("GeGLU", since=29)
def geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    core.check_shape("the second input", x, gate.shape)
    return core.convert(gelu(core.widen(gate), approximate=approximate) * core.widen(x), x.dtype)


@operator("Gelu", domain=MICROSOFT)
def exact_gelu(x: Value) -> Value:
    return gelu(x)


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    return gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(x if bias is None else x + bias, approximate="tanh")


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)
