"""Prepares small weights in NumPy: XLA would take seconds to compile what then runs in milliseconds.

What is prepared here never depends on earlier calls, so equal weights in one place give equal bits.
"""

from collections.abc import Mapping, Sequence

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Node, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering import Context
from onnx2jax.runtime.inputs import Tensor

_SMALL = 2**18


def prepare_small(
    wanted: Sequence[Value], weights: Mapping[str, Tensor], context: Context
) -> dict[Value, jax.Array]:
    """Those of `wanted` that NumPy can compute from small weights on the CPU."""
    arrays: dict[Value, Array] = {}
    for node in core.ancestors(wanted):
        if len(node.outputs) == 1 and all(x in arrays for x in node.inputs):
            (y,) = node.outputs
            if y.size <= _SMALL and y.dtype.kind in "biuf" and context.dtype(y.dtype) == y.dtype:
                with np.errstate(all="ignore"):
                    result = _computed(node, [arrays[x] for x in node.inputs], weights)
                if result is not None:
                    arrays[y] = np.asarray(result, y.dtype)
    return {y: jax.device_put(np.array(arrays[y], order="C")) for y in wanted if y in arrays}


def _computed(node: Node, operands: Sequence[Array], weights: Mapping[str, Tensor]) -> Array | None:
    match node.op:
        case core.Weight(name):
            weight = weights[name]
            return np.asarray(weight) if isinstance(weight, np.ndarray) or _is_on_host(weight) else None
        case core.Constant():
            return node.outputs[0].data
        case core.Barrier():
            return operands[0]
        case core.Dot(contract, batch=((), ()), dtype=None):
            return np.tensordot(operands[0], operands[1], contract)
    return node.op.fold(*operands)


def _is_on_host(array: jax.Array) -> bool:
    """A committed array's results must stay with it."""
    return not array.committed and all(device.platform == "cpu" for device in array.devices())
