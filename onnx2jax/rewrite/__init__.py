"""From a core graph to a faster one that computes the same, in a file per rewrite."""

from typing import Literal, TypeAlias

from onnx2jax.core import Graph

Target: TypeAlias = Literal["cpu", "accelerator"]


def rewrite(graph: Graph, target: Target, optimize: bool, product_type: object) -> Graph:
    return graph
