"""Carries gradients through quantized tensors, which in JAX can have none.

A quantizer gives its codes a float surrogate, with `core.WithGradient`. Here each op on such codes gets a
surrogate too: the same op on floats. Where the codes become floats again, those take the surrogate's
gradient. The forward pass computes none of this, so its values and its speed stay as they are.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Value, dtypes
from onnx2jax.core.dtypes import BOOL, FLOAT32, STANDARD_FLOATS


def trace_surrogates(graph: Graph) -> Graph:
    quantizes = any(_has_surrogate(node.outputs[0]) for node in graph.all_nodes())
    return core.apply_rule(graph, lambda _: _follow) if quantizes else graph


def without_surrogates(graph: Graph) -> Graph:
    """Removes the ops that serve only gradients, for a call that nothing differentiates."""

    def rule(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
        if isinstance(node.op, core.Grad):  # the model itself differentiates this body
            return core.apply_many(node.op, *operands)
        return operands[0] if isinstance(node.op, core.WithGradient | core.Bilinear) else None

    has_any = core.WithGradient in graph.kinds or core.Bilinear in graph.kinds
    return core.apply_rule(graph, lambda _: rule) if has_any else graph


def quantized_values(nodes: Iterable[Node]) -> set[Value]:
    """The results that will have a surrogate, and so lose their gradient if they leave their program."""
    found: set[Value] = set()
    for node in nodes:
        if _has_surrogate(node.outputs[0]) or not found.isdisjoint(node.inputs[: _data_count(node.op)]):
            found.update(y for y in node.outputs if y.dtype not in (*STANDARD_FLOATS, BOOL))
    return found


def _has_surrogate(x: Value) -> bool:
    return isinstance(x.op, core.WithGradient) and x.dtype not in STANDARD_FLOATS


def _data_count(op: Op) -> int | None:
    """How many of the first operands a gradient can reach, or None for all. The others are indices."""
    match op:
        case core.Gather() | core.DynamicSlice() | core.TopK():
            return 1
        case core.Scatter() | core.DynamicUpdate():
            return 2
        case core.Binary(name) | core.Unary(name):
            return None if name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs") else 0
        case core.Compare() | core.ArgReduce() | core.Sort() | core.Bitcast() | core.Host() | core.Custom():
            return 0
    return None


def _follow(node: Node, operands: Sequence[Value]) -> Value | Sequence[Value] | None:
    op = node.op
    if isinstance(op, core.Cond | core.While | core.Scan):
        return _carry_as_floats(node, operands)
    if not any(map(_has_surrogate, operands)) or isinstance(op, core.Grad):
        return None
    if isinstance(op, core.Composite):
        plain = Graph(node.inputs, (core.inline(op, node.inputs),))
        return core.replay(plain, operands, lambda _: _follow)
    codes = [x.inputs[0] if _has_surrogate(x) else x for x in operands]
    y, *others = core.apply_many(op, *codes)
    data = operands[: _data_count(op)]
    if y.dtype == BOOL or not any(map(_has_surrogate, data)):
        return [y, *others]
    if isinstance(op, core.Convert):
        return core.with_gradient(y, operands[0].inputs[1])
    return [core.with_gradient(y, core.apply(op, *map(_as_float, data), *codes[len(data) :])), *others]


def _as_float(x: Value) -> Value:
    if _has_surrogate(x):
        return core.with_gradient(core.convert(x.inputs[0], FLOAT32), x.inputs[1])
    return x if x.dtype == BOOL else core.convert(x, FLOAT32)


def _may_be_codes(x: Value) -> bool:
    is_number = dtypes.is_integer(x.dtype) or dtypes.is_float(x.dtype)
    return is_number and x.dtype.itemsize <= 2 and x.dtype not in STANDARD_FLOATS


def _carry_as_floats(node: Node, operands: Sequence[Value]) -> Sequence[Value] | None:
    """Rebuilds a loop or a branch so that quantized codes enter and leave it as floats, or returns None.

    Floats hold the codes exactly, and can carry a gradient.
    """
    op = node.op
    assert isinstance(op, core.Cond | core.While | core.Scan)
    own = 0 if isinstance(op, core.Cond) else len(node.outputs)
    own = op.carries + op.scanned if isinstance(op, core.Scan) else own
    if not any(map(_may_be_codes, (*node.inputs[:own], *node.outputs))):
        return None

    def floats(values: Sequence[Value]) -> list[Value]:
        return [core.convert(x, FLOAT32) if _may_be_codes(x) else x for x in values]

    def codes(values: Sequence[Value], like: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(
            x if x.dtype == old.dtype else core.with_gradient(core.convert(x, old.dtype), x)
            for x, old in zip(values, like, strict=True)
        )

    def in_floats(body: Graph) -> Graph:
        inputs = tuple(core.parameter(x.type) for x in (*floats(body.inputs[:own]), *body.inputs[own:]))
        return Graph(inputs, tuple(floats(core.replay(body, codes(inputs, body.inputs)))))

    widened = replace(op, **{name: in_floats(body) for name, body in op.bodies.items()})  # type: ignore[arg-type]
    results = core.apply_many(widened, *floats(node.inputs[:own]), *node.inputs[own:])
    return core.replay(Graph(node.inputs, codes(results, node.outputs)), operands, lambda _: _follow)
