"""Padding rules for branches and loops. Their bodies are padded as the outer graph is."""

from collections.abc import Sequence
from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value, dtypes
from onnx2jax.core.control import is_singular
from onnx2jax.padding.padder import Padder, Part, Results, fitted, rule


def _run(p: Padder, body: Graph, own: Sequence[Value], active: Value | None = None) -> list[Value]:
    """Pads `body` and returns its stored outputs. `own` has the stored values of its own parameters."""
    inner = p.inside(dict(zip(body.inputs, own, strict=False)), active)
    if active is not None and p.for_gradients and any(map(is_singular, body.all_nodes())):
        # A step in the padding may have an infinite derivative, so no gradient may leave it.
        known = [x for x in body.inputs if x in inner.values and x.dtype in dtypes.STANDARD_FLOATS]
        inner.values.update(
            {x: core.where(active, y := inner.values[x], core.stop_gradient(y)) for x in known}
        )
    inner.run(body.nodes)
    return [inner.part(y).data for y in body.outputs]


def _as_parameters(p: Padder, values: Sequence[Value], body: Graph) -> list[Value]:
    return [p.fit(x, parameter.shape) for x, parameter in zip(values, body.inputs, strict=False)]


@rule.register
def _cond(op: core.Cond, p: Padder, node: Node, predicate: Part) -> Results:
    return core.cond(predicate.data, lambda: _run(p, op.if_true, ()), lambda: _run(p, op.if_false, ()))


@rule.register
def _while(op: core.While, p: Padder, node: Node, *state: Part) -> Results:
    """Pads a While. In a padding step of an outer loop it does not start, since it might never end there."""
    go, *rest = _as_parameters(p, [x.data for x in state], op.body)
    start = [go if p.active is None else go & p.active, *rest]
    return core.while_loop(lambda *own: _as_parameters(p, _run(p, op.body, own), op.body), start)


@rule.register
def _scan(op: core.Scan, p: Padder, node: Node, *operands: Part) -> Results:
    """Pads a Scan. Steps past the real length keep the state, even in reverse, where they run first."""
    (length,), count = p.bounds.stored((op.length,)), op.carries
    state = _as_parameters(p, [x.data for x in operands[:count]], op.body)
    slices = zip(operands[count:], op.body.inputs[count:], strict=False)
    xs = [fitted(x.data, (length, *p.bounds.stored(each.shape))) for x, each in slices]
    flags = [core.iota(length) < p.size(op.length)] if p.bounds.varies(op.length) else []

    def step(*own: Value) -> list[Value]:
        active = own[-1] if flags else None
        results = _run(p, op.body, own[: len(operands)], active)
        updated = _as_parameters(p, results[:count], op.body)
        if active is not None:
            updated = [core.where(active, new, old) for new, old in zip(updated, own, strict=False)]
        return [*updated, *results[count:]]

    return core.scan(step, state, [*xs, *flags], length, op.reverse, op.recompute)


@rule.register
def _grad(op: core.Grad, p: Padder, node: Node, *operands: Part) -> Results:
    safe = replace(p, for_gradients=True)

    def total(*own: Value) -> list[Value]:
        (y,) = _run(safe, op.body, own)
        return [p.inside({}).filled(Part(y, op.body.outputs[0].shape), None)]

    return core.grad(total, _as_parameters(p, [x.data for x in operands], op.body))
