"""Runs products in a 16-bit type. All else, statistics and softmax included, keeps its own."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.rewrite.transform import Rule


def autocast(dtype: dtypes.DType, graph: Graph) -> Rule:
    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, core.Dot | core.Conv | core.ConvTranspose):
            return None
        if operands[0].dtype not in dtypes.STANDARD_FLOATS:
            return None
        return core.convert(
            core.apply(node.op, *(core.convert(x, dtype) for x in operands)), operands[0].dtype
        )

    return rule
