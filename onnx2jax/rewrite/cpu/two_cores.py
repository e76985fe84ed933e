"""Gives a small product, such as a mobile network's, to two cores.

XLA hands a core a tile of up to 256×256 results, so a product with about that many runs on one. It does
share out a batch of products, so two halves become a batch.
"""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Dot, Node, Value, dtypes
from onnx2jax.rewrite.cpu.few_rows import is_layer
from onnx2jax.rewrite.rules import Site

_FEW_RESULTS = 2 * 256**2
_MIN_WORK = 2e6  # multiplications; fewer take no longer than waking a core
_MAX_WORK = 3e7  # XLA shares out a larger product by itself
_THIN = 8  # if any side is this short, the time goes on memory and not on multiplying


def on_two_cores(node: Node, site: Site) -> Value | None:
    """Halves a small product into a batch of two. Not with AVX-512, where it ends too soon to gain."""
    target = site.target
    if target.cores < 2 or target.lanes > 8 or not (target.shares_batches and target.keeps_weights):
        return None
    match node:
        case Node(Dot((_, (axis,)), ((), ())) as op, (x, weight)) if _is_small_layer(op, x, weight):
            rows, shape = core.reshape(x, (-1, x.shape[-1])), node.outputs[0].shape
            # The operand that is not halved is copied, so it must be the smaller one.
            count, halves = (rows.shape[0], _by_rows) if x.size > weight.size else (shape[-1], _by_columns)
            return None if count % 2 else core.reshape(halves(op, rows, weight, axis), shape)
    return None


def _is_small_layer(op: Dot, x: Value, weight: Value) -> bool:
    if not is_layer(op, x, weight):
        return False
    rows = core.product(x.shape[:-1])
    work = int(rows * weight.size)
    is_small = _MIN_WORK < work < _MAX_WORK and work // x.shape[-1] <= _FEW_RESULTS
    return is_small and min(rows, *weight.shape) > _THIN and x.dtype == dtypes.FLOAT32


def _batched(op: Dot, axis: int) -> Dot:
    return replace(op, contract=((2,), (axis + 1,)), batch=((0,), (0,)))


def _by_rows(op: Dot, rows: Value, weight: Value, axis: int) -> Value:
    """Multiplies the two halves of the rows as a batch, by a stack of two copies of the weight.

    A stack is prepared once, where a broadcast would be stored on every call.
    """
    halves = core.reshape(rows, (2, -1, rows.shape[1]))
    return core.apply(_batched(op, axis), halves, core.stack([weight, weight], 0))


def _by_columns(op: Dot, rows: Value, weight: Value, axis: int) -> Value:
    halves = core.reshape(core.moveaxis(weight, axis, 1), (2, -1, rows.shape[1]))
    y = core.apply(_batched(op, 1), core.broadcast_to(rows, (2, *rows.shape)), halves)
    return core.moveaxis(core.stored(y), 0, 1)
