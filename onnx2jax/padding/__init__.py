"""Turns a core graph with symbolic sizes into a static one that runs any sizes up to their bounds.

A tensor is stored at its bound, with the real part in the leading corner, and each symbol becomes a run-time
scalar. The padding may hold anything, NaN included: a rule fills it wherever it could reach the real part.
"""

from onnx2jax.padding import control, indexing, layout, products, reductions
from onnx2jax.padding.bounds import TYPICAL, Bounds
from onnx2jax.padding.padder import fitted, pad_graph
from onnx2jax.padding.stages import Stage, split_into_stages
from onnx2jax.padding.symbols import Definition, Definitions, GuardedGraph, KnownSizes, symbols_in, symbols_of
from onnx2jax.padding.work import Work

__all__ = [
    "TYPICAL",
    "Bounds",
    "Definition",
    "Definitions",
    "GuardedGraph",
    "KnownSizes",
    "Stage",
    "Work",
    "control",
    "fitted",
    "indexing",
    "layout",
    "pad_graph",
    "products",
    "reductions",
    "split_into_stages",
    "symbols_in",
    "symbols_of",
]
