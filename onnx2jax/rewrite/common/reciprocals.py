"""Multiplies by a reciprocal in place of a division, where no step can see the difference.

A correctly rounded division keeps XLA from fusing what lies around it, such as the whole of an attention.
"""

import math
from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Attention, Binary, Broadcast, Composite, Gelu, Graph, Node, Op, Value, dtypes
from onnx2jax.rewrite.rules import Declined, Site, only_on

_MAX_EXPONENT = 14  # the reciprocal of such a power of two is a normal number even in float16


@only_on(Binary, Composite)
def use_reciprocals(node: Node, site: Site) -> Value | Declined | None:
    """Turns a division into a product with the reciprocal.

    It applies to a power of two, whose reciprocal is exact, and to the scale inside attention or GELU.
    """
    match node:
        case Node(Binary("div"), (_, Value(Broadcast(), (divisor,)))) if _is_power_of_two(divisor):
            return _by_reciprocal(node.op, node.inputs)
        case Node(Composite(Attention() | Gelu() as meaning, body) as op, operands):
            if not (divisors := [x.inputs[1] for x in body.nodes if _is_scaling(x.op, x.inputs)]):
                return None
            if _has_step(body):
                return Declined("it rounds or compares a quotient")
            # A repeated number that comes from outside is now read before it is repeated.
            outer = dict(zip(body.inputs, operands, strict=True))
            numbers = {outer[x].inputs[0]: None for x in divisors if x in outer and outer[x].inputs}
            y = core.inline(op, operands, _by_reciprocal)
            return core.composite(meaning, y, [*operands, *(x for x in numbers if x not in operands)])
    return None


def _is_power_of_two(x: Value) -> bool:
    if x.data is None or x.size != 1 or core.holds_dims(x):
        return False
    fraction, exponent = math.frexp(float(x.data.item()))
    return x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64) and fraction == 0.5 and abs(exponent) <= _MAX_EXPONENT


def _is_scaling(op: Op, operands: Sequence[Value]) -> bool:
    """Whether the op divides a tensor of floats by one number."""
    match op, operands:
        case Binary("div"), (x, Value(Broadcast(), (divisor,))):
            return divisor.size == 1 and dtypes.is_float(x.dtype)
    return False


def _by_reciprocal(op: Op, operands: Sequence[Value]) -> Value | None:
    if not _is_scaling(op, operands):
        return None
    x, divisor = operands
    return x * core.apply(divisor.op, 1 / divisor.inputs[0])


def _has_step(body: Graph) -> bool:
    """Whether an op that jumps, such as a rounding or a comparison, takes anything made from a quotient."""
    inexact: set[Value] = set()
    for node in body.nodes:
        reads_one = not inexact.isdisjoint(node.inputs)
        if reads_one and _jumps(node):
            return True
        if reads_one or _is_scaling(node.op, node.inputs):
            inexact.update(node.outputs)
    return False


def _jumps(node: Node) -> bool:
    match node:
        case Node(core.Compare(), (a, b)):  # exporters guard a softmax with tests for NaN and for -inf
            return a is not b and not any(map(_is_infinite, (a, b)))
        case Node(core.Unary(name) | Binary(name)):
            return name in ("floor", "ceil", "round", "sign", "rem")
        case Node(core.Convert(dtype), (x,)):
            return dtypes.is_float(x.dtype) and dtype not in dtypes.STANDARD_FLOATS
    return isinstance(node.op, core.ArgReduce | core.Sort | core.TopK | core.Bitcast) or bool(node.op.bodies)


def _is_infinite(x: Value) -> bool:
    known = x.inputs[0] if isinstance(x.op, Broadcast) else x
    return (
        known.data is not None and known.data.dtype.kind == "f" and bool((abs(known.data) == math.inf).all())
    )
