"""Walks an ONNX graph and calls each node's operator, on symbolic shapes or on concrete ones."""

from onnx2jax.expand.nodes import Operators, check_supported
from onnx2jax.expand.roles import WeightRoles, weight_roles
from onnx2jax.expand.symbolic import SymbolicExpansion, size_stem
from onnx2jax.expand.walk import Expansion

__all__ = [
    "Expansion",
    "Operators",
    "SymbolicExpansion",
    "WeightRoles",
    "check_supported",
    "size_stem",
    "weight_roles",
]
