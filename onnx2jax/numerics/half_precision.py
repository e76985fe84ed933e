"""Computes 16-bit floats in float32, and rounds them only where they must be 16 bits wide.

That is where a product, a convolution, an explicit Cast, a loop's state or an output takes them. So a
square or a sum on the way to a small result cannot overflow, which is also so in ONNX Runtime on a CPU.

Each computed 16-bit value gets a float32 twin. Arithmetic reads the twin, and all else reads the
value itself, which is the twin rounded. Whichever of the two nothing reads is not part of the graph.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Value
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, HALF_FLOATS, DType
from onnx2jax.numerics.kinds import MOVES, PRODUCTS, only_picks

_MAX_STEPS_TO_SOFTMAX = 8


def has_float16(graph: Graph) -> bool:
    return _has_type(graph, (FLOAT16,))


def _has_type(graph: Graph, types: Container[DType]) -> bool:
    return any(y.dtype in types for node in graph.all_nodes() for y in (*node.inputs, *node.outputs))


def widen_halves(graph: Graph, round_products: bool = False, *, widen_products: bool = False) -> Graph:
    """Computes the graph's 16-bit floats in float32, and rounds them only where they must be 16 bits wide.

    With `round_products`, a product's result is 16 bits wide too. The exceptions are scores that reach a
    softmax, and a float16 result that is scaled next and so might overflow before that. With
    `widen_products`, a product takes its rounded operands in float32.
    """
    if not _has_type(graph, HALF_FLOATS):
        return graph
    twins: dict[Value, Value] = {}

    def wide(x: Value) -> Value:
        return twins[x] if x in twins else core.widen(x) if x.dtype in HALF_FLOATS else x

    def in_float32(op: Op, x: Value, *rest: Value) -> tuple[Value, ...]:
        """The left operand is rounded after its moves. The right one, a weight or a cache, keeps 16 bits."""
        left = core.widen(core.convert(twins.get(x, x), x.dtype))
        return core.apply_many(op, left, *(rest if isinstance(op, core.PackedDot) else map(core.widen, rest)))

    def paired(y: Value, twin: Value) -> Value:
        if y is not twin:
            twins[y] = twin
        return y

    def make_rule(body: Graph) -> core.Rule:
        def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
            op, result = node.op, node.outputs[0]
            is_half = result.dtype in HALF_FLOATS
            if not is_half and not any(x.dtype in HALF_FLOATS for x in operands):
                return None
            match op:
                case core.Unary("rounded") | core.Bitcast():
                    return None
                case core.Constant(value) if value.dtype != result.dtype:
                    return paired(result, core.constant(value, FLOAT32))
                case core.Convert(dtype):
                    y = core.convert(x := wide(operands[0]), dtype)
                    return paired(y, core.convert(x, FLOAT32)) if is_half else y
                case _ if is_half and isinstance(op, PRODUCTS) and widen_products:
                    results = in_float32(replace(op, dtype=None), *operands)
                case _ if is_half and isinstance(op, PRODUCTS):
                    may_overflow = result.dtype == FLOAT16 and _is_scaled(body, result)
                    if round_products and not (may_overflow or _is_scores(body, result)):
                        return None
                    results = core.apply_many(replace(op, dtype=FLOAT32), *operands)
                case core.Iota():
                    results = core.apply_many(replace(op, dtype=FLOAT32))
                case _ if only_picks(op):
                    if not any(x in twins for x in operands):
                        return None
                    return paired(core.apply(op, *operands), core.apply(op, *map(wide, operands)))
                case _ if isinstance(op, _ARITHMETIC):
                    results = core.apply_many(op, *map(wide, operands))
                case _:
                    return None
            return [
                paired(core.convert(y, old.dtype), y) for y, old in zip(results, node.outputs, strict=True)
            ]

        return rule

    return core.apply_rule(graph, make_rule)


_ARITHMETIC = (
    core.Elementwise | core.Reduce | core.ArgReduce | core.Cumulative | core.ReduceWindow | core.Softmax
    | core.Scatter | core.Sort | core.TopK
)  # fmt: skip


def _is_scaled(graph: Graph, x: Value) -> bool:
    """Whether the next arithmetic on `x` multiplies or divides it by one number, as Gemm's alpha does."""
    for user in graph.users.get(x, ()):
        match user:
            case Node(core.Binary("mul" | "div"), operands):
                if any(isinstance(y.op, core.Broadcast) and y.inputs[0].size == 1 for y in operands):
                    return True
            case Node(core.Reshape() | core.Transpose() | core.Convert()) if _is_scaled(
                graph, user.outputs[0]
            ):
                return True
    return False


def _is_scores(graph: Graph, x: Value, steps: int = _MAX_STEPS_TO_SOFTMAX) -> bool:
    """Whether `x` reaches a softmax through a few elementwise steps and moves."""
    return steps > 0 and any(
        isinstance(user.op, core.Softmax)
        or (isinstance(user.op, core.Elementwise | MOVES) and _is_scores(graph, user.outputs[0], steps - 1))
        for user in set(graph.users.get(x, ()))
        if user is not None
    )
