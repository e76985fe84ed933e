"""ONNX Runtime's MoE and QMoE. An expert is fc2(activation(fc1(x))), and fc3 may be a second branch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import TypedDict, Unpack

from onnx2jax import core
from onnx2jax.core import InvalidModelError, UnsupportedError, Value
from onnx2jax.ops.elementwise.activation import gelu, relu, swish
from onnx2jax.ops.experts import weights
from onnx2jax.ops.experts.dispatch import through_experts
from onnx2jax.ops.experts.routing import route
from onnx2jax.ops.experts.weights import Matrices, Stack, StackShape, of_expert
from onnx2jax.ops.registry import MICROSOFT, Fixed, operator

_GATED = ("swiglu", "geglu")
_ACTIVATIONS: Mapping[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "relu": relu,
    "relu2": lambda x: core.integer_pow(relu(x), 2),
    "silu": swish,
    "gelu": partial(gelu, approximate="tanh"),
    "geglu": partial(gelu, approximate="tanh"),
}


class MixtureAttributes(TypedDict, total=False):
    activation_alpha: float
    activation_beta: float
    activation_type: str
    k: int
    normalize_routing_weights: int
    swiglu_fusion: int
    swiglu_limit: float
    swiglu_limit_after_activation: int
    use_sparse_mixer: int


@dataclass(frozen=True)
class _Mixture:
    """The attributes that MoE and QMoE share."""

    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    activation_type: str = "relu"
    k: int = 1
    normalize_routing_weights: int = 0
    swiglu_fusion: int = 0
    swiglu_limit: float = inf
    swiglu_limit_after_activation: int = 0
    use_sparse_mixer: int = 0

    def is_fused(self, has_fc3: bool) -> bool:
        """Whether fc1 holds both branches. Files from before `swiglu_fusion` existed interleave them."""
        core.check_choice("activation_type", self.activation_type, [*_ACTIVATIONS, "swiglu"])
        core.check_choice("swiglu_fusion", self.swiglu_fusion, (0, 1, 2))
        if self.activation_type in _GATED and self.swiglu_fusion and has_fc3:
            raise InvalidModelError(f"swiglu_fusion is {self.swiglu_fusion}, so fc3 cannot be given")
        return self.activation_type in _GATED and not has_fc3

    def activate(self, gate: Value, linear: Value | None) -> Value:
        if linear is None and self.activation_type in _GATED:
            half = gate.shape[1] // 2
            second, step = (half, 1) if self.swiglu_fusion == 2 else (1, 2)
            gate, linear = (core.narrow(gate, 1, start, half, step) for start in (0, second))
        if linear is None:
            return _ACTIVATIONS[self.activation_type](gate)
        if self.activation_type != "swiglu":
            return _ACTIVATIONS[self.activation_type](gate) * linear
        limit, alpha = self.swiglu_limit, self.activation_alpha
        if self.swiglu_limit_after_activation:
            gate = core.minimum(swish(gate, alpha=alpha), limit)
        else:
            gate = swish(core.minimum(gate, limit), alpha=alpha)
        return gate * (core.clip(linear, -limit, limit) + self.activation_beta)


def _product(rows: Value, planes: Sequence[Value]) -> Value:
    """The product of `rows` and the transpose of an expert's matrix, in at least float32.

    The matrix is the left operand, which XLA on a CPU reads without repacking it. A lone row is doubled,
    since XLA's loop for a vector is slower than its kernel for two.
    """
    if rows.shape[0] == 1:
        return _product(core.broadcast_to(rows, (2, rows.shape[1])), planes)[:1]
    parts = []
    for i, plane in enumerate(planes):
        columns = core.transpose(core.narrow(rows, 1, i, plane.shape[1], len(planes)), (1, 0))
        parts.append(core.widen(core.convert(plane, rows.dtype) @ core.stored(columns)))
    return core.transpose(core.stored(sum(parts[1:], parts[0])), (1, 0))


def _mix(
    x: Value,
    logits: Value,
    stacks: tuple[Stack, Stack, Stack | None],
    read: Callable[[Stack, StackShape], Matrices],
    mixture: _Mixture,
    router_weights: Value | None = None,
) -> Value:
    core.check_rank("the input", x, 2, 3)
    fc1, fc2, fc3 = stacks
    elements, tokens, width = fc2.elements(), core.product(x.shape[:-1]), x.shape[-1]
    count, is_fused = int(fc2.weights.shape[0]), mixture.is_fused(fc3 is not None)
    core.check_shape("router_probs", logits, (tokens, count))
    inner = elements // width

    def layer(stack: Stack, shape: StackShape) -> Callable[[Value, Value], Value]:
        matrix = read(stack, shape)
        if stack.bias is not None:
            stack.checked("experts_bias", stack.bias, *shape[:2])

        def apply(number: Value, rows: Value) -> Value:
            y = _product(core.convert(rows, x.dtype), matrix(number))
            return y if stack.bias is None else y + core.convert(of_expert(stack.bias, number), y.dtype)

        return apply

    up, down = layer(fc1, (count, inner * (1 + is_fused), width)), layer(fc2, (count, width, inner))
    beside = None if fc3 is None else layer(fc3, (count, inner, width))

    def expert(number: Value, rows: Value) -> Value:
        return down(number, mixture.activate(up(number, rows), beside(number, rows) if beside else None))

    choices, shares = route(
        logits, mixture.k, mixture.normalize_routing_weights, mixture.use_sparse_mixer, router_weights
    )
    results = through_experts(expert, count, core.reshape(core.widen(x), (tokens, width)), choices)
    y = core.reduce_sum(results * core.convert(shares, results.dtype)[..., None], 1)
    return core.reshape(core.convert(y, x.dtype), x.shape)


def _check_no_fc3(*parts: Value | None) -> None:
    if any(part is not None for part in parts):
        raise InvalidModelError("fc3 has a bias, scales or zero points, but no weights")


@operator("MoE", domain=MICROSOFT)
def moe(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    **attributes: Unpack[MixtureAttributes],
) -> Value:
    """A mixture of experts with float weights. Despite its name, `router_probs` holds logits."""
    if fc3_weights is None:
        _check_no_fc3(fc3_bias)
    fc3 = None if fc3_weights is None else Stack("fc3", fc3_weights, fc3_bias)
    stacks = (Stack("fc1", fc1_weights, fc1_bias), Stack("fc2", fc2_weights, fc2_bias), fc3)
    return _mix(x, router_probs, stacks, weights.floats, _Mixture(**attributes))


@operator("QMoE", domain=MICROSOFT)
def quantized_moe(
    x: Value,
    router_probs: Value,
    fc1_weights: Fixed,
    fc1_scales: Fixed | None,
    fc1_bias: Value | None,
    fc2_weights: Fixed,
    fc2_scales: Fixed | None = None,
    fc2_bias: Value | None = None,
    fc3_weights: Fixed | None = None,
    fc3_scales: Fixed | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    router_weights: Value | None = None,
    fc1_global_scale: Fixed | None = None,
    fc2_global_scale: Fixed | None = None,
    *activation_scales: Value | None,
    accuracy_level: int = 0,
    block_size: int = 0,
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    **attributes: Unpack[MixtureAttributes],
) -> Value:
    """A mixture of experts with quantized weights.

    `accuracy_level` only permits a lower precision for `x`, which keeps its own here.
    """
    if quant_type == "wfp4afp8" or activation_scales:
        raise UnsupportedError(
            "activations in float8 are not supported: export with only the weights quantized"
        )
    read = _format(quant_type, max(block_size, 0), weights_prepacked)

    def bits(own: int | None) -> int:
        chosen = expert_weight_bits if own is None else own
        core.check_choice("the number of bits in a weight", chosen, (2, 3, 4, 8))
        return {"int": chosen, "fp8": 8}.get(quant_type, 4)

    bits1, bits2, bits3 = map(bits, (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits))
    fc1 = Stack("fc1", fc1_weights, fc1_bias, bits1, fc1_scales, fc1_zero_points, fc1_global_scale)
    fc2 = Stack("fc2", fc2_weights, fc2_bias, bits2, fc2_scales, fc2_zero_points, fc2_global_scale)
    if fc3_weights is None:
        _check_no_fc3(fc3_scales, fc3_bias, fc3_zero_points)
    fc3 = (
        None
        if fc3_weights is None
        else Stack("fc3", fc3_weights, fc3_bias, bits3, fc3_scales, fc3_zero_points)
    )
    return _mix(x, router_probs, (fc1, fc2, fc3), read, _Mixture(**attributes), router_weights)


def _format(quant_type: str, block_size: int, prepacked: int) -> Callable[[Stack, StackShape], Matrices]:
    core.check_choice("quant_type", quant_type, ("int", "fp8", *weights.FP4_BLOCKS))
    core.check_choice("weights_prepacked", prepacked, (-1, 0, 1))
    if quant_type == "fp8":
        return partial(weights.fp8, block_size=block_size)
    if quant_type == "int":
        if prepacked == 1:
            raise weights.prepacked_error()
        return partial(weights.integers, block_size=block_size)
    fixed = weights.FP4_BLOCKS[quant_type]
    core.check_choice(f"for {quant_type}, block_size", block_size or fixed, [fixed])
    return partial(weights.fp4, block_size=fixed, by_rows=prepacked == 1)
