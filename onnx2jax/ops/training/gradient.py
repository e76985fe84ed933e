"""Gradient, from the training domain."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import ShapeError, Value
from onnx2jax.ops.control.subgraph import tensors
from onnx2jax.ops.registry import TRAINING, Subgraph, operator


@operator("Gradient", domain=TRAINING)
def gradient(
    *inputs: Value, xs: Sequence[str], y: str, function: Subgraph, zs: Sequence[str] = ()
) -> Sequence[Value]:
    """The gradient of `y` for each of `xs`. The reader supplies `function`, the graph from inputs to `y`."""
    if len(inputs) != len(xs) + len(zs):
        raise ShapeError(f"xs and zs name {len(xs) + len(zs)} tensors, but there are {len(inputs)} inputs")
    with core.noting(None):
        return core.grad(lambda *values: tensors(function(*values, *inputs[len(xs) :])), inputs[: len(xs)])
