"""Multiplies by keys and values that several heads share, without copying them for each head.

Exporters spell grouped-query attention as Unsqueeze, Expand and Reshape. The copies cost more than
the product of a decode step. Here the heads of a group become more rows of the other operand.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Dot, Graph, Node, Value
from onnx2jax.rewrite.transform import Rule


def share_heads(graph: Graph) -> Rule:
    return _shared


def _shared(node: Node, operands: Sequence[Value]) -> Value | None:
    op = node.op
    if not isinstance(op, Dot) or not op.batch[0] or op.batch[0] != tuple(range(len(op.batch[0]))):
        return None
    (a, b), heads = operands, len(op.batch[0]) - 1
    single = _before_repeat(b, op.batch[1][-1])
    if single is None:
        return None
    count = single.shape[op.batch[1][-1]]
    grouped = core.reshape(a, (*a.shape[:heads], count, a.shape[heads] // count, *a.shape[heads + 1 :]))
    contract = [axis + 1 for axis in op.contract[0]], op.contract[1]
    return core.reshape(core.dot(grouped, single, contract, op.batch), node.outputs[0].shape)


def _before_repeat(x: Value, axis: int) -> Value | None:
    """The tensor of which `x` repeats each element along `axis`, if it is made so."""
    if isinstance(x.op, core.Transpose):
        inner = _before_repeat(x.node.inputs[0], x.op.perm[axis])
        return None if inner is None else core.transpose(inner, x.op.perm)
    if not isinstance(x.op, core.Reshape) or not isinstance((wide := x.node.inputs[0]).op, core.Broadcast):
        return None
    source = wide.node.inputs[0]
    if wide.rank != x.rank + 1 or source.shape != core.replaced(wide.shape, axis + 1, 1):
        return None
    count, group = wide.shape[axis : axis + 2]
    if (
        not isinstance(count, int)
        or not count
        or x.shape != (*wide.shape[:axis], count * group, *wide.shape[axis + 2 :])
    ):
        return None
    return core.squeeze(source, axis + 1)
