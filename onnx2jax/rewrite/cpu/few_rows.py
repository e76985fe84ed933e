"""Multiplies a few rows by a large weight with little or no repacking.

XLA on a CPU repacks a product's right operand on every call, and with few rows that takes longer than
the arithmetic. The left operand is read in place. A weight that is stored in tiles, or as a constant, is
packed all the same.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from onnx2jax import core
from onnx2jax.core import Dot, Node, Value, dtypes
from onnx2jax.rewrite.choice import Choice
from onnx2jax.rewrite.cpu import costs
from onnx2jax.rewrite.rules import Site, only_on
from onnx2jax.rewrite.target import Target

_FEW_ROWS = 256  # with more rows, packing is too small a share to be worth a second copy of the weight
_LARGE_WEIGHT = 2**14


@only_on(Dot)
def few_rows(node: Node, site: Site) -> Value | None:
    match node:
        case Node(Dot((_, (_,)), ((), ()) | ((0,), (0,))) as op, (x, weight)) if is_layer(op, x, weight):
            if core.product(weight.shape[-2:]) >= _LARGE_WEIGHT and 0 < _sizes(op, x, weight)[0] <= _FEW_ROWS:
                choice = product_choice(site.target, op, x, weight)
                return choice.forms[site.target.pick(choice)](x, weight)
    return None


def is_layer(op: Dot, x: Value, weight: Value) -> bool:
    """Whether the product multiplies rows of data by a weight matrix, or a stack of them, at fixed sizes."""
    if not x.node.varies or weight.node.varies or not core.is_static(x.shape + weight.shape):
        return False
    return weight.rank == 2 + len(op.batch[0]) and op.contract[0] == (x.rank - 1,)


def _sizes(op: Dot, x: Value, weight: Value) -> tuple[int, int, int, int]:
    """The rows, the length of the sum, the columns, and how many such products there are."""
    stacked, inner = len(op.batch[0]), int(x.shape[-1])
    rows, elements = core.product(x.shape[stacked:-1]), core.product(weight.shape[-2:])
    return int(rows), inner, int(elements) // inner, int(core.product(x.shape[:stacked]))


def product_choice(target: Target, op: Dot, x: Value, weight: Value) -> Choice:
    rows, inner, columns, count = _sizes(op, x, weight)
    if rows == 1 and x.dtype == dtypes.FLOAT32 and weight.rank == 2:
        estimates = {"whole": costs.vector_product(target, inner * columns, 1)}
        if _halved(weight, op, target.keeps_weights)[0].shape[0] % 2 == 0:
            estimates["halves"] = costs.vector_product(target, inner * columns, 2)
    else:
        estimates = costs.layer(target, rows, inner, columns, count)
    forms: Mapping[str, Callable[[Dot, Value, Value], Value]] = {
        "whole": core.apply,
        "halves": partial(_by_halves, may_copy=target.keeps_weights),
        "weight_right": partial(_weight_right, from_end=2),
        "weight_turned": partial(_weight_right, from_end=1),
        "weight_left": _weight_left,
    }
    return Choice(op, x, weight, {name: partial(forms[name], op) for name in estimates}, estimates)


def _weight_right(op: Dot, x: Value, weight: Value, from_end: int) -> Value:
    """Multiplies with the weight on the right, and its summed axis at position `-from_end`.

    Which position packs faster depends on the processor.
    """
    (summed, (axis,)), place = op.contract, weight.rank - from_end
    return core.apply(replace(op, contract=(summed, (place,))), x, core.moveaxis(weight, axis, place))


def _weight_left(op: Dot, x: Value, weight: Value) -> Value:
    """Multiplies with the weight on the left, where it is read in place. The rows become the vector axis."""
    weight, last = core.moveaxis(weight, op.contract[1][0], -1), weight.rank - 1
    rows = core.reshape(x, (*weight.shape[:-2], -1, x.shape[-1]))
    product = core.stored(core.apply(replace(op, contract=((last,), (last,))), weight, rows))
    return core.reshape(core.moveaxis(product, -1, -2), (*x.shape[:-1], weight.shape[-2]))


def _halved(weight: Value, op: Dot, may_copy: bool) -> tuple[Value, int]:
    """The matrix whose rows are split in two, and its axis that is summed over.

    A large weight is read along that axis, since walking down its columns takes up to twice as long on some
    processors. Any other is halved as it is stored, which needs no copy.
    """
    (axis,) = op.contract[1]
    if isinstance(weight.op, core.Transpose):
        weight, axis = weight.inputs[0], 1 - axis
    if may_copy and axis == 0 and weight.size >= costs.UNCACHED_WEIGHT and weight.shape[1] % 2 == 0:
        return core.transpose(weight, (1, 0)), 1
    return weight, axis


def _by_halves(op: Dot, x: Value, weight: Value, may_copy: bool) -> Value:
    """Multiplies one row, as in a decode step, by the two halves of the weight as a batch.

    The time goes on reading the weight, which XLA shares out among cores only for a batch.
    """
    (weight, axis), row, shape = _halved(weight, op, may_copy), core.flatten(x), (*x.shape[:-1], -1)
    halves, batch = core.reshape(weight, (2, -1, weight.shape[1])), ([0], [0])
    if axis == 1:
        both = core.stored(core.broadcast_to(row, (2, row.size)))
        return core.reshape(core.dot(halves, both, ([2], [1]), batch), shape)
    sums = core.dot(core.reshape(row, (2, -1)), halves, ([1], [1]), batch)
    return core.reshape(core.stored(sums[0] + sums[1]), shape)
