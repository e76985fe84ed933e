"""Gives products 16-bit operands, where a 16-bit `dtype=` asks for it or a 16-bit file allows it."""

from collections.abc import Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.dtypes import FLOAT32, HALF_FLOATS, INT32, INT64, STANDARD_FLOATS, DType
from onnx2jax.numerics.kinds import MOVES, PRODUCTS


def autocast(graph: Graph, dtype: DType) -> Graph:
    """Converts the float operands of products and convolutions to `dtype`. All other ops keep their types."""

    def rule(node: Node, operands: Sequence[Value]) -> Value | None:
        if not isinstance(node.op, PRODUCTS) or operands[0].dtype not in STANDARD_FLOATS:
            return None
        if isinstance(node.op, core.Dot) and _may_take_positions(node.op, operands):
            return None
        factors = 1 if isinstance(node.op, core.PackedDot) else 2  # its weight unpacks to the type of x
        product = core.apply(
            node.op, *(core.convert(x, dtype) for x in operands[:factors]), *operands[factors:]
        )
        return core.convert(product, operands[0].dtype)

    return core.apply_rule(graph, lambda _: rule)


def _may_take_positions(op: core.Dot, operands: Sequence[Value]) -> bool:
    """True if a product may have token positions as an operand, and so must keep its precision.

    Rotary embeddings multiply positions by frequencies, and bfloat16 cannot count beyond 256. The signs are
    an operand that was converted from integers, or a product that sums nothing, which would gain nothing from
    16 bits either.
    """
    if all(operands[0].shape[axis] == 1 for axis in op.contract[0]):
        return True
    sources = (_before_conversion(x) for x in operands)
    return any(x is not None and x.dtype in (INT32, INT64) for x in sources)


def narrow_products(graph: Graph) -> Graph:
    """Gives products 16-bit operands again where an operator has widened them, as recurrent layers do.

    The sums stay in float32. So does a loop's state, which is rounded only for its product with a weight.
    """

    def make_rule(body: Graph) -> core.Rule:
        def rule(node: Node, operands: Sequence[Value]) -> Value | None:
            if not isinstance(node.op, core.Dot) or node.outputs[0].dtype != FLOAT32:
                return None
            a, b = map(_widened_from, operands)
            is_recurrent = body is not graph and a is None and not operands[1].node.varies
            if b is None or not (is_recurrent or (a is not None and a == b)):
                return None
            users = body.users[node.outputs[0]]
            is_stored = all(user is not None and isinstance(user.op, core.Scan) for user in users)
            op = node.op if is_stored else replace(node.op, dtype=FLOAT32)
            return core.widen(core.apply(op, *(core.convert(x, b) for x in operands)))

        return rule

    has_halves = any(x.dtype in HALF_FLOATS for node in graph.all_nodes() for x in node.inputs)
    return core.apply_rule(graph, make_rule) if has_halves else graph


def _widened_from(x: Value) -> DType | None:
    """The 16-bit type that `x` was widened from. None if there is none, or if the file's own Cast did it."""
    source = _before_conversion(x)
    if source is None or source.dtype not in HALF_FLOATS or source.op == core.Unary("rounded"):
        return None
    return source.dtype


def _before_conversion(x: Value) -> Value | None:
    """What `x` was converted from, if it has only been moved or masked since."""
    while isinstance(x.op, MOVES) and not isinstance(x.op, core.Concat | core.DynamicUpdate):
        if isinstance(x.op, core.Select) and x.inputs[2].node.varies:
            return None
        x = x.inputs[isinstance(x.op, core.Select)]
    return x.inputs[0] if isinstance(x.op, core.Convert) else None
