"""Padding rules for the ops that combine or order elements.

Each first fills the padding, or sorts it last, so that it cannot affect the real result.
"""

from dataclasses import replace
from math import inf

from onnx2jax import core
from onnx2jax.core import Node
from onnx2jax.padding.padder import Padder, Part, Results, fitted_axis, rule
from onnx2jax.padding.products import static_pads


@rule.register
def _reduce(op: core.Reduce, p: Padder, node: Node, x: Part) -> Results:
    return core.apply(op, p.filled(x, op.axes, core.identity_of(op.name, x.data.dtype)))


@rule.register
def _arg_reduce(op: core.ArgReduce, p: Padder, node: Node, x: Part) -> Results:
    """Pads an argmax or argmin by filling with the identity. A tie goes to a real element, as those lead."""
    y = p.filled(x, [op.axis], core.identity_of(op.name, x.data.dtype))
    return core.apply(op, fitted_axis(y, op.axis, core.max_size(y.shape[op.axis], 1)))


@rule.register
def _cumulative(op: core.Cumulative, p: Padder, node: Node, x: Part) -> Results:
    identity = -inf if op.name == "logsumexp" else core.identity_of(op.name, x.data.dtype)
    return core.apply(op, p.filled(x, [op.axis], identity) if op.reverse else x.data)


@rule.register
def _reduce_window(op: core.ReduceWindow, p: Padder, node: Node, x: Part) -> Results:
    axes = list(zip(op.window, op.strides, op.dilations, op.pads, node.outputs[0].shape, strict=True))
    y, pads = static_pads(p, x, 0, axes, core.identity_of(op.name, x.data.dtype))
    return core.apply(replace(op, pads=pads), y)


@rule.register
def _softmax(op: core.Softmax, p: Padder, node: Node, x: Part) -> Results:
    """Pads a Softmax. Its result is finite even if the real axis is empty, so a product need not zero it."""
    size, dtype = x.shape[op.axis], x.data.dtype
    lowest = core.constant(-inf, dtype)
    y = p.filled(
        x, [op.axis], lowest if p.bounds.range(size)[0] > 0 else core.where(p.size(size) > 0, lowest, 0)
    )
    is_hidden = y is not x.data and isinstance(y.op, core.Select)
    return core.apply(op, core.apply(core.HidePadding(), *y.inputs) if is_hidden else y)


@rule.register
def _sort(op: core.Sort, p: Padder, node: Node, *operands: Part) -> Results:
    shape = node.outputs[0].shape
    xs = [p.fit(x.data, shape) for x in operands]
    if (is_real := p.mask(Part(xs[0], shape), [op.axis])) is None:
        return core.apply_many(op, *xs)
    return core.sort([core.broadcast_to(~is_real, xs[0].shape), *xs], op.axis, op.keys + 1)[1:]


@rule.register
def _top_k(op: core.TopK, p: Padder, node: Node, x: Part) -> Results:
    (k,), last = p.bounds.stored((op.k,)), len(x.shape) - 1
    y = fitted_axis(x.data, last, core.max_size(x.data.shape[-1], k))
    return core.top_k(p.filled(Part(y, x.shape), [last], core.identity_of("max", y.dtype)), k)
