"""Claims that a transformation keeps from being read. The program checks them, and marks its outputs.

It is the outputs that are marked, since a NaN further in is lost in a comparison, a cast or a shape.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnx2jax import core
from onnx2jax.core import DynamicShapeError, Item, Value, dtypes
from onnx2jax.ops.control.subgraph import all_hold
from onnx2jax.reader import OnnxGraph, OnnxNode, pruned


@dataclass(frozen=True)
class Unchecked:
    node: OnnxNode  # of the main graph
    claim: Value


def mark_failures(graph: OnnxGraph, outputs: Sequence[Item], unchecked: Sequence[Unchecked]) -> list[Item]:
    """Each output is NaN, or its integer type's extreme, wherever a claim that it rests on is false."""
    if not unchecked:
        return list(outputs)
    results = []
    for declared, item in zip(graph.outputs, outputs, strict=True):
        needed = {node.number for node in pruned(replace(graph, outputs=(declared,))).nodes}
        relied = [x for x in unchecked if x.node.number in needed]
        if relied and (plain := [y.dtype for y in core.tensors_in(item) if not _can_mark(y.dtype)]):
            raise DynamicShapeError(
                f"{relied[0].node}: the length of a slice depends on traced values, and output "
                f'"{declared.name}" is {dtypes.dtype_name(plain[0])}, which has no value to show that the '
                "slice left its axis. Call the model outside jax.jit and jax.vmap, or leave that output "
                "out with load(..., outputs=[...])"
            )
        results.append(_marked(item, all_hold([x.claim for x in relied])) if relied else item)
    return results


def _can_mark(dtype: dtypes.DType) -> bool:
    """A narrow integer's extremes are ordinary values, such as a white pixel."""
    return dtype in dtypes.STANDARD_FLOATS or (dtype.kind in "iuc" and dtype.itemsize >= 4)


def _marked(item: Item, holds: Value) -> Item:
    match item:
        case core.TensorList():
            return core.TensorList(tuple(_marked_tensor(y, holds) for y in item.items), item.dtype)
        case core.Maybe() if item.item is not None:
            return replace(item, item=_marked(item.item, holds))
        case Value():
            return _marked_tensor(item, holds)
    return item


def _marked_tensor(y: Value, holds: Value) -> Value:
    if dtypes.is_integer(y.dtype):
        return core.where(holds, y, dtypes.finite_range(y.dtype)[not dtypes.is_signed(y.dtype)])
    return y * core.where(holds, core.constant(1, y.dtype), np.nan)  # a product, so gradients are NaN too
