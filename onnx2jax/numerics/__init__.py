"""Passes that settle which numbers a graph computes. Unlike rewrites, they also run with `optimize=False`."""

from onnx2jax.numerics.autocast import autocast, narrow_products
from onnx2jax.numerics.faults import discharge_checks, offending_value
from onnx2jax.numerics.half_precision import has_float16, widen_halves
from onnx2jax.numerics.half_storage import store_halves
from onnx2jax.numerics.narrow_integers import narrow_integers
from onnx2jax.numerics.surrogates import quantized_values, trace_surrogates, without_surrogates

__all__ = [
    "autocast",
    "discharge_checks",
    "has_float16",
    "narrow_integers",
    "narrow_products",
    "offending_value",
    "quantized_values",
    "store_halves",
    "trace_surrogates",
    "widen_halves",
    "without_surrogates",
]
