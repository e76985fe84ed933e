"""Traces a model under `jit` from its signature alone, with no input values."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import jax

from onnx2jax.cli.samples import shape_at
from onnx2jax.core import InputError, UnsupportedError, dtypes
from onnx2jax.model import Model
from onnx2jax.runtime.keys import FIXED_KEY, MissingKeyError
from onnx2jax.runtime.specs import TensorSpec

_Result = TypeVar("_Result")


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

    def onnx_model(model: Model, inputs: Mapping[str, object], key: jax.Array | None = None) -> object:
        return list(model.run(inputs, rng_key=key).values())

    return with_key_if_needed(partial(jax.jit(onnx_model).trace, model, abstract_inputs(model.inputs, sizes)))


def with_key_if_needed(function: Callable[..., _Result]) -> _Result:
    """Calls a function that traces a model. If that draws random numbers, it gets the type of a key."""
    try:
        return function()
    except MissingKeyError:
        return function(jax.ShapeDtypeStruct(FIXED_KEY.shape, FIXED_KEY.dtype))
