"""Traces a model under `jit` from its signature alone, with no input values."""

from collections.abc import Mapping, Sequence

import jax

from onnx2jax.cli.samples import shape_at
from onnx2jax.core import InputError, UnsupportedError, dtypes
from onnx2jax.model import Model
from onnx2jax.runtime.specs import TensorSpec


def abstract_inputs(specs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> dict[str, object]:
    """Shapes and types without values. An optional input is left empty."""
    return {spec.name: None if spec.kind == "optional" else _abstract(spec, sizes) for spec in specs}


def _abstract(spec: TensorSpec, sizes: Mapping[str, int]) -> jax.ShapeDtypeStruct:
    if spec.kind == "map" or spec.dtype == dtypes.STRING:
        raise UnsupportedError(f"JAX has no type for input {spec}")
    shape = shape_at(spec, sizes)
    if spec.kind == "sequence":
        raise InputError(f"the file does not give the length of input {spec}")
    return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(spec.dtype))


def trace(model: Model, sizes: Mapping[str, int]) -> jax.stages.Traced:
    """Traces the model at these sizes, with its weights as arguments."""

    def onnx_model(model: Model, inputs: Mapping[str, object]) -> object:
        return list(model.run(inputs).values())

    return jax.jit(onnx_model).trace(model, abstract_inputs(model.inputs, sizes))
