"""Recognises a softmax or its logarithm spelled out as ReduceMax, Sub, Exp and ReduceSum.

The core op keeps small log-probabilities that the spelled-out sum rounds away, and is what the
attention rewrites look for.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Binary, Graph, Node, Op, Unary, Value
from onnx2jax.rewrite.transform import Rule


def recognise_softmax(graph: Graph) -> Rule:
    return _softmax


def _softmax(node: Node, operands: Sequence[Value]) -> Value | None:
    if node.op not in (Binary("div"), Binary("sub")) or not isinstance(operands[1].op, core.Broadcast):
        return None
    log, first, second = node.op == Binary("sub"), operands[0], operands[1].node.inputs[0]
    total = _operand(second, Unary("log")) if log else second
    if total is None or (found := _reduced(total, "sum")) is None:
        return None
    powers, axis = found
    shifted = _operand(powers, Unary("exp"))
    if shifted is None or first is not (shifted if log else powers) or shifted.op != Binary("sub"):
        return None
    x, peak = shifted.node.inputs
    if not isinstance(peak.op, core.Broadcast) or _reduced(peak.node.inputs[0], "max") != (x, axis):
        return None
    return core.softmax(x, axis, log)


def _operand(value: Value, op: Op) -> Value | None:
    return value.node.inputs[0] if value.op == op else None


def _reduced(value: Value, name: core.ReduceName) -> tuple[Value, int] | None:
    """The tensor and the axis, if `value` is this reduction of one axis, kept with size 1."""
    if not isinstance(value.op, core.Reshape):
        return None
    op = (inner := value.node.inputs[0]).op
    if not isinstance(op, core.Reduce) or op.name != name or len(op.axes) != 1:
        return None
    (x,), (axis,) = inner.node.inputs, op.axes
    return (x, axis) if value.shape == core.replaced(x.shape, axis, 1) else None
