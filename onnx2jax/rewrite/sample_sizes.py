"""Shows, before any input size is known, which forms of each weight the strategies may ask for."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.rewrite.transform import apply_rule

# A batch, and a size for the other axes, in each regime that the strategies tell apart.
_SAMPLES = ((1, 7), (1, 8), (2, 16), (1024, 1024))


def with_sample_sizes(graph: Graph) -> Graph:
    """With more outputs: each product of a weight and a symbolic tensor again, at a few sizes. Never run."""
    inputs, outputs = list(graph.inputs), list(graph.outputs)

    def rule(node: Node, operands: Sequence[Value]) -> None:
        op = node.op
        if not isinstance(op, core.Dot | core.Conv | core.ConvTranspose):
            return
        x, weight = operands
        if weight.node.varies or core.is_static(x.shape) or not core.dtypes.is_float(x.dtype):
            return
        if not isinstance(op, core.Dot):
            op = replace(op, pads=tuple(pair if core.is_static(pair) else (0, 0) for pair in op.pads))
        for batch, size in _SAMPLES:
            shape = [n if isinstance(n, int) else size if axis else batch for axis, n in enumerate(x.shape)]
            inputs.append(core.parameter(core.TensorType(x.dtype, tuple(shape))))
            with suppress(core.ShapeError):
                outputs.append(core.apply(op, inputs[-1], weight))

    apply_rule(graph, lambda _: rule)
    return Graph(tuple(inputs), tuple(outputs))
