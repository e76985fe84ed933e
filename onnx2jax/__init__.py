"""Run ONNX models in JAX: `onnx2jax.load(path)` returns a function for jit, vmap and grad."""

import importlib
from typing import TYPE_CHECKING

from onnx2jax.core import (
    Dim,
    DynamicShapeError,
    Error,
    InputError,
    InvalidModelError,
    ShapeError,
    UnsupportedError,
)
from onnx2jax.core.collector import uncollected as _uncollected

with _uncollected():
    from onnx2jax.generation import cache as _cache  # noqa: F401  # an export may have one in its signature
    from onnx2jax.loading import infer_shapes, load
    from onnx2jax.model import Model
    from onnx2jax.runtime.bounded.padded import Padded
    from onnx2jax.runtime.specs import TensorSpec

if TYPE_CHECKING:
    from onnx2jax import backend
    from onnx2jax.generation.decoder import Decoder
else:

    def __getattr__(name):
        """Imports at its first use what a first result does not need."""
        if name == "backend":
            return importlib.import_module("onnx2jax.backend")
        if name == "Decoder":
            return importlib.import_module("onnx2jax.generation.decoder").Decoder
        raise AttributeError(f"module 'onnx2jax' has no attribute {name!r}")

    def __dir__():
        return __all__


__all__ = [
    "Decoder",
    "Dim",
    "DynamicShapeError",
    "Error",
    "InputError",
    "InvalidModelError",
    "Model",
    "Padded",
    "ShapeError",
    "TensorSpec",
    "UnsupportedError",
    "backend",
    "infer_shapes",
    "load",
]
