"""From a core graph to a faster one that computes the same, in a file per rewrite."""

from functools import partial
from typing import Literal, TypeAlias

from onnx2jax.core import Graph
from onnx2jax.core.dtypes import DType
from onnx2jax.rewrite.attention import block_attention
from onnx2jax.rewrite.autocast import autocast
from onnx2jax.rewrite.fold_affine import fold_affine
from onnx2jax.rewrite.integer_products import integer_products
from onnx2jax.rewrite.layout import sink_transposes
from onnx2jax.rewrite.simplify import simplify
from onnx2jax.rewrite.strategies import cpu_strategies
from onnx2jax.rewrite.transform import RuleMaker, apply_rule

Target: TypeAlias = Literal["cpu", "accelerator"]

_EVERYWHERE: tuple[RuleMaker, ...] = (simplify, sink_transposes, simplify, fold_affine, integer_products)
_BY_TARGET: dict[Target, tuple[RuleMaker, ...]] = {
    "cpu": (cpu_strategies, block_attention, simplify),
    "accelerator": (),
}


def rewrite(graph: Graph, target: Target, optimize: bool = True, product_type: DType | None = None) -> Graph:
    """With `product_type`, float products take operands of that 16-bit type."""
    rules = [*_EVERYWHERE] if optimize else []
    if product_type is not None:
        rules.append(partial(autocast, product_type))
    for rule in [*rules, *(_BY_TARGET[target] if optimize else ())]:
        graph = apply_rule(graph, rule)
    return graph
