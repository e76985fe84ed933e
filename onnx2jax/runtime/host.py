"""Runs a step on the host, in NumPy: the ops on strings, maps and image files, which XLA has no form of."""

from collections.abc import Sequence

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, UnsupportedError
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering import types
from onnx2jax.runtime.inputs import Tensor, is_traced


def run_on_host(graph: Graph, inputs: Sequence[Tensor], is_export: bool) -> list[Tensor]:
    if is_export or any(map(is_traced, inputs)):
        node = next(node for node in graph.nodes if node.inputs)
        raise UnsupportedError(
            f'node "{node.origin}" works on strings, maps or images, so it runs on the host and cannot '
            "be under jit, vmap or grad. Call the model directly, or select numeric tensors with "
            "load(..., outputs=[...])"
        )
    given = {x: np.asarray(array).astype(x.dtype) for x, array in zip(graph.inputs, inputs, strict=True)}
    arrays = core.evaluate_in_numpy(graph.outputs, given, lambda _: True)
    if stuck := next((node for node in graph.nodes if node.outputs[0] not in arrays), None):
        raise UnsupportedError(
            f'node "{stuck.origin}": cannot apply {type(stuck.op).__name__} to these strings; '
            "is an index out of range?"
        )
    return [_from_host(arrays[y]) for y in graph.outputs]


def _from_host(array: Array) -> Tensor:
    if array.dtype == core.dtypes.STRING:
        return array
    with jax.core.eval_context():
        return jax.numpy.asarray(types.narrowed(array, types.runtime_dtype(array.dtype)))
