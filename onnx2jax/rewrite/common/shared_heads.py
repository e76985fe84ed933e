"""Multiplies by keys and values that several heads share, without copying them for each head.

Exporters spell grouped-query attention as Unsqueeze, Expand and Reshape. The copies cost more than
the product of a decode step. Here the heads of a group become more rows of the other operand.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Attention, Broadcast, Composite, Dot, Node, Op, Reshape, Value
from onnx2jax.rewrite.rules import Site, only_on


@only_on(Dot, Composite)
def share_heads(node: Node, site: Site) -> Value | None:
    singles: dict[Value, Value] = {}

    def share(op: Op, operands: Sequence[Value]) -> Value | None:
        match op, operands:
            case Dot(contract, (batch, paired)), (a, b) if batch and batch == tuple(range(len(batch))):
                if (b not in node.inputs) or (single := _before_repeat(b, paired[-1])) is None:
                    return None
                single, heads = singles.setdefault(b, single), batch[-1]
                count = single.shape[paired[-1]]
                rows = core.reshape(
                    a, (*a.shape[:heads], count, a.shape[heads] // count, *a.shape[heads + 1 :])
                )
                y = core.dot(rows, single, ([axis + 1 for axis in contract[0]], contract[1]), op.batch)
                return core.reshape(y, (*a.shape[: heads + 1], *y.shape[heads + 2 :]))
        return None

    match node:
        case Node(Dot() as op, operands):
            return share(op, operands)
        case Node(Composite(Attention() as meaning) as composite, operands):
            y = core.inline(composite, operands, share)
            if singles:  # a repeated tensor that is also read in some other way stays an operand
                read = {
                    x for step in core.ancestors([y], {*operands, *singles.values()}) for x in step.inputs
                }
                kept = [x for x in singles if x in read]
                return core.composite(meaning, y, [*(singles.get(x, x) for x in operands), *kept])
    return None


def _before_repeat(x: Value, axis: int) -> Value | None:
    """The tensor of which `x` repeats each element along `axis`, if it is made so."""
    match x:
        case Value(core.Transpose(perm), (y,)) if (single := _before_repeat(y, perm[axis])) is not None:
            return core.transpose(single, perm)
        case Value(core.Elementwise() as op, (y, *others)) if all(map(_is_one_number, others)):
            if (single := _before_repeat(y, axis)) is not None:  # it is cast or scaled after the copy
                return core.apply(op, single, *(core.broadcast_to(z.inputs[0], single.shape) for z in others))
        case Value(Reshape(), (Value(Broadcast(wide), (source,)),)) if len(wide) == x.rank + 1:
            count, group = wide[axis : axis + 2]
            merged = (*wide[:axis], count * group, *wide[axis + 2 :])
            if source.shape == core.replaced(wide, axis + 1, 1) and x.shape == merged:
                return core.squeeze(source, axis + 1) if isinstance(count, int) and count else None
    return None


def _is_one_number(x: Value) -> bool:
    return isinstance(x.op, Broadcast) and x.inputs[0].size == 1
