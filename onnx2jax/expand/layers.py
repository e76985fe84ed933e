"""The part that a tensor plays in a layer: its weight, its bias, or the scale of a quantized weight."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx2jax.reader import OnnxNode


def _table(*rows: tuple[str, dict[int, str]]) -> dict[str, dict[int, str]]:
    return {op_type: inputs for op_types, inputs in rows for op_type in op_types.split()}


# What PyTorch calls each input of an operator that is a layer by itself.
PRODUCTS = _table(
    ("MatMul FusedMatMul MatMulInteger MatMulBnb4 ConvInteger", {1: "weight"}),
    ("Gemm FusedGemm GemmFastGelu Conv FusedConv NhwcConv ConvTranspose", {1: "weight", 2: "bias"}),
    ("DeformConv", {1: "weight", 3: "bias"}),
    ("DynamicQuantizeMatMul", {1: "weight", 4: "bias"}),
    ("MatMulNBits", {1: "weight", 5: "bias"}),
    ("MatMulIntegerToFloat", {1: "weight", 6: "bias"}),
    ("QLinearMatMul", {3: "weight"}),
    ("QGemm", {3: "weight", 6: "bias"}),
    ("QLinearConv", {3: "weight", 8: "bias"}),
)
RECURRENT = _table(("RNN GRU LSTM DynamicQuantizeLSTM", {1: "weight_ih", 2: "weight_hh", 3: "bias"}))
FUSED_ATTENTION = _table(
    ("com.microsoft.Attention com.microsoft.QAttention", {1: "qkv_weight", 2: "qkv_bias"}),
    ("com.microsoft.MultiHeadAttention", {3: "qkv_bias"}),
)
LAYERS = PRODUCTS | _table(
    ("Gather GatherBlockQuantized", {0: "weight"}),
    ("PRelu RMSNormalization SimplifiedLayerNormalization", {1: "weight"}),
    ("LayerNormalization GroupNormalization GroupNorm InstanceNormalization", {1: "weight", 2: "bias"}),
    ("BatchNormalization", {1: "weight", 2: "bias", 3: "running_mean", 4: "running_var"}),
)


class Quantized(NamedTuple):
    """The positions of a quantized input and of what belongs to it."""

    data: int
    scale: int | None
    zero_point: int


QUANTIZED = {
    "QuantizeLinear": [Quantized(0, 1, 2)],
    "DequantizeLinear": [Quantized(0, 1, 2)],
    "GatherBlockQuantized": [Quantized(0, 2, 3)],
    "MatMulNBits": [Quantized(1, 2, 3)],
    "DynamicQuantizeMatMul": [Quantized(1, 2, 3)],
    "MatMulIntegerToFloat": [Quantized(1, 3, 5)],
    "MatMulInteger": [Quantized(1, None, 3)],
    "ConvInteger": [Quantized(1, None, 3)],
    "QLinearMatMul": [Quantized(3, 4, 5)],
    "QLinearConv": [Quantized(3, 4, 5)],
    "QGemm": [Quantized(3, 4, 5)],
    "DynamicQuantizeLSTM": [Quantized(1, 8, 9), Quantized(2, 10, 11)],
}

_PASSING = ("Identity", "Cast", "Reshape", "QuantizeLinear", "DequantizeLinear")
_BIAS_INPUTS = {
    "BiasGelu": 1,
    "FastGelu": 1,
    "SkipLayerNormalization": 4,
    "SkipSimplifiedLayerNormalization": 3,
}


class Use(NamedTuple):
    """One input of one node."""

    node: OnnxNode
    position: int


@dataclass(frozen=True)
class Flow:
    """The nodes that read each tensor."""

    readers: Mapping[str, Sequence[Use]]

    @staticmethod
    def of(nodes: Sequence[OnnxNode]) -> "Flow":
        readers = defaultdict(list)
        for node in nodes:
            for position, name in enumerate(node.inputs if node.operator not in ("Shape", "Size") else ()):
                readers[name].append(Use(node, position))
        return Flow(dict(readers))

    def uses(self, tensor: str, *, also_through: Sequence[str] = ()) -> list[Use]:
        """The uses of a tensor, nearest first, past the nodes that only change its type or shape."""
        found, tensors = [], [tensor]
        for name in tensors:
            for use in self.readers.get(name, ()):
                passes = use.position == 0 and use.node.op_type in (*_PASSING, *also_through)
                if passes:
                    tensors += filter(None, use.node.outputs[:1])
                else:
                    found.append(use)
        return found

    def added_to(self, product: OnnxNode) -> Iterator[Use]:
        """The input that is added to a product's result, if that sum is the only use of the result."""
        uses = self.uses(product.outputs[0])
        if product.op_type.endswith("Integer") and [use.node.op_type for use in uses] == ["Mul"]:
            uses = self.uses(uses[0].node.outputs[0])  # after the scales
        for node, position in uses if len(uses) == 1 else ():
            if node.op_type == "Add":
                yield Use(node, 1 - position)
            elif node.op_type == "QLinearAdd" and position in (0, 3):
                yield Use(node, 3 - position)
            elif position < 2 and _BIAS_INPUTS.get(node.op_type, len(node.inputs)) < len(node.inputs):
                yield Use(node, _BIAS_INPUTS[node.op_type])
