"""The forms of attention on a CPU."""

from collections.abc import Sequence
from functools import partial

from onnx2jax import core
from onnx2jax.core import Attention, Composite, Dot, Node, Op, Softmax, Value
from onnx2jax.rewrite.common.blocks import in_blocks
from onnx2jax.rewrite.kernels.attention import has_attention
from onnx2jax.rewrite.rules import Declined, Site, only_on


@only_on(Composite)
def attention_in_cache(node: Node, site: Site) -> Value | Declined | None:
    """Computes long attention a block of heads and queries at a time, so that the scores stay in cache."""
    match node:
        case Node(Composite(Attention()) as op) if not _gets_kernel(op, site):
            return in_blocks(node, site.target.block_bytes, "its scores fit in cache")
    return None


@only_on(Composite)
def divide_late(node: Node, site: Site) -> Value | Declined | None:
    """Divides by the softmax's sum after the product with the values, which saves a pass over the scores."""
    match node:
        case Node(Composite(Attention(keys, (axis,)) as meaning, body) as op, operands) if not _gets_kernel(
            op, site
        ):
            if core.at_most(keys, node.outputs[0].shape[axis]) is not False:
                return Declined("it has no more scores than results")
            softmaxes = [n.inputs[0] for n in body.nodes if _weighs_by_softmax(n.op, n.inputs)]
            if not softmaxes or len(body.users[softmaxes[0]]) > 1:
                return Declined("its softmax does not go straight into the product")
            return core.composite(
                meaning, core.inline(op, operands, partial(_divided_late, operands)), operands
            )
    return None


def _gets_kernel(op: Composite, site: Site) -> bool:
    return site.target.kernels is not None and has_attention(op.body)


def _weighs_by_softmax(op: Op, operands: Sequence[Value]) -> bool:
    match op, operands:
        case Dot(((summed,), _), (batch, _)), (Value(Softmax(axis, log=False)) as weights, values):
            is_plain = batch == tuple(range(len(batch))) and values.rank == len(batch) + 2
            return is_plain and summed == axis == weights.rank - 1
    return False


def _divided_late(outer: Sequence[Value], op: Op, operands: Sequence[Value]) -> Value | None:
    """Computes softmax(scores) @ values as the product of the exponentials, divided by their sum.

    A row that is wholly masked is NaN, as its softmax is, but puts no NaN into any gradient.
    Only derivatives guard against it, since a select here slows a whole transformer by a tenth.
    A softmax among the composite's own operands, `outer`, is not part of it.
    """
    if not _weighs_by_softmax(op, operands) or operands[0] in outer:
        return None
    (scores,), values = operands[0].inputs, operands[1]
    peak = core.apply(core.Peak("max", (scores.rank - 1,)), scores)
    powers = core.exp(core.binary("sub_peak", scores, core.unsqueeze(peak, [scores.rank - 1])))
    weighted, total = core.apply(op, powers, values), core.reduce_sum(powers, -1, keepdims=True)
    totals = total, core.where(core.equal(total, 0), 1, total)
    return core.with_gradient(*(core.binary("approximate_div", weighted, x) for x in totals))
