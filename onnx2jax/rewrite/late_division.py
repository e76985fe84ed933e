"""Divides by a softmax's sum after the product that it feeds, when that has fewer elements.

In attention this saves a pass over the scores.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value
from onnx2jax.rewrite.transform import Rule, only_user


def divide_late(graph: Graph) -> Rule:
    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        op = node.op
        if not isinstance(op, Dot) or not only_user(graph, node.inputs[0]):
            return None
        weights, values = operands
        last, batch = weights.rank - 1, op.batch[0]
        if weights.op != core.Softmax(last) or op.contract[0] != (last,) or batch != tuple(range(len(batch))):
            return None
        result = node.outputs[0]
        if result.rank != weights.rank or result.dtype.itemsize < 4:
            return None
        if core.at_most(weights.shape[-1], result.shape[-1]) is not False:
            return None
        (scores,) = weights.node.inputs
        powers = core.exp(core.binary("sub_peak", scores, core.reduce_max(scores, -1, keepdims=True)))
        return core.apply(op, powers, values) / core.reduce_sum(powers, -1, keepdims=True)

    return rule
