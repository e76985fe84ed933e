"""Lowers each core op to `jax.lax`, in a file per family of ops. Importing a family registers its rules."""

from onnx2jax.lowering import (
    checkpoints,
    control,
    elementwise,
    indexing,
    layout,
    linear,
    packed,
    reduction,
    sources,
    stacking,
)
from onnx2jax.lowering.context import Context, evaluate
from onnx2jax.lowering.kernels import primitive

__all__ = [
    "Context",
    "checkpoints",
    "control",
    "elementwise",
    "evaluate",
    "indexing",
    "layout",
    "linear",
    "packed",
    "primitive",
    "reduction",
    "sources",
    "stacking",
]
