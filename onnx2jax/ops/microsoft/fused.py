"""Products and convolutions that ONNX Runtime's optimizers have fused with their neighbours."""

from collections.abc import Mapping, Sequence
from typing import Unpack

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Value
from onnx2jax.ops.elementwise.activation import gelu
from onnx2jax.ops.elementwise.named_activation import find_activation
from onnx2jax.ops.products.matmul import gemm
from onnx2jax.ops.registry import MICROSOFT, operator
from onnx2jax.ops.windows.conv import ConvAttributes, conv


def _activate(x: Value, name: str, given: Mapping[str, float]) -> Value:
    """Applies the activation called `name`, if any. All its parameters must be `given`."""
    if not name:
        return x
    named = find_activation(name)
    if not all(key in given for key in named.parameters):
        raise InvalidModelError(f"the activation {name} needs {' and '.join(named.parameters)}")
    return named.function(x, **{key: given[key] for key in named.parameters})


def _as_matrices(x: Value, rows_first: int, transposed: int) -> Value:
    if rows_first:
        if x.rank < 3:
            raise ShapeError(f"transBatchA and transBatchB need batch axes, which {x} lacks")
        x = core.moveaxis(x, 0, -2)
    return core.moveaxis(x, -1, -2) if transposed and x.rank > 1 else x


@operator("FusedMatMul", domain=MICROSOFT)
@operator("TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    """MatMul with a scale, and with transposes of its operands.

    A batch transpose moves the first axis behind the batch axes. Vectors are never transposed.
    """
    a, b = _as_matrices(a, transBatchA, transA), _as_matrices(b, transBatchB, transB)
    if alpha == 1:
        return a @ b
    # In 16 bits the unscaled product could overflow where the result does not.
    return (a * alpha) @ b if a.dtype.itemsize < 4 and abs(alpha) < 1 else (a @ b) * alpha


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activate(y, activation, {name: value for name, value in given.items() if value is not None})


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Unpack[ConvAttributes],
) -> Value:
    """Conv, then the sum with `z`, then an activation."""
    y = conv(x, w, b, **attributes)
    if z is not None:
        y += core.broadcast_to(z, y.shape)
    return _activate(y, activation, dict(zip(("alpha", "beta"), activation_params, strict=False)))


@operator("NhwcConv", domain=MICROSOFT)
def nhwc_conv(x: Value, w: Value, b: Value | None = None, **attributes: Unpack[ConvAttributes]) -> Value:
    """Conv with the channels last, in the input, the result and the kernel."""
    y = conv(core.moveaxis(x, -1, 1), core.moveaxis(w, -1, 1), b, **attributes)
    return core.moveaxis(y, 1, -1)


@operator("BiasAdd", domain=MICROSOFT)
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    core.check_shape("bias", bias, x.shape[-1:])
    core.check_shape("skip", skip, x.shape)
    return x + bias + skip


@operator("BiasSplitGelu", domain=MICROSOFT)
def bias_split_gelu(x: Value, bias: Value) -> Value:
    core.check_rank("X", x, 3)
    core.check_shape("bias", bias, x.shape[-1:])
    left, right = core.split(x + core.broadcast_to(bias, x.shape), (x.shape[-1] // 2,) * 2, -1)
    return left * gelu(right)


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    """x + y * gate, with a gate for each row. With `gate_weight`, the gate is sigmoid(gate @ gate_weight)."""
    core.check_shape("Y", y, x.shape)
    if gate_weight is not None:
        core.check_shape("gate_weight", gate_weight, (*gate.shape[-1:], 1))
        gate = core.sigmoid(gate @ gate_weight)
    core.check_shape("the gate", gate, (*x.shape[:-1], 1))
    return x + y * gate
