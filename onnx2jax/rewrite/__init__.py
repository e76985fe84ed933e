"""From a core graph to a faster one that computes the same, in a file per rewrite."""

from functools import partial, reduce
from typing import Literal, TypeAlias

from onnx2jax.core import Graph
from onnx2jax.core.dtypes import DType
from onnx2jax.rewrite.attention import block_attention
from onnx2jax.rewrite.autocast import autocast
from onnx2jax.rewrite.byte_products import byte_products
from onnx2jax.rewrite.few_rows import few_rows
from onnx2jax.rewrite.fold_affine import fold_affine
from onnx2jax.rewrite.fusion_limits import repeat_broadcasts, store_reduced
from onnx2jax.rewrite.integer_products import integer_products
from onnx2jax.rewrite.late_division import divide_late
from onnx2jax.rewrite.layout import sink_transposes
from onnx2jax.rewrite.shared_heads import share_heads
from onnx2jax.rewrite.simplify import simplify
from onnx2jax.rewrite.spelled_softmax import recognise_softmax
from onnx2jax.rewrite.strategies import cpu_strategies
from onnx2jax.rewrite.transform import RuleMaker, apply_rule

Target: TypeAlias = Literal["cpu", "accelerator"]

_EVERYWHERE: tuple[RuleMaker, ...] = (simplify, recognise_softmax, sink_transposes, simplify, fold_affine)
_BY_TARGET: dict[Target, tuple[RuleMaker, ...]] = {
    "cpu": (
        byte_products,
        integer_products,
        cpu_strategies,
        few_rows,
        block_attention,
        store_reduced,
        divide_late,
        share_heads,
        simplify,
        repeat_broadcasts,
    ),
    "accelerator": (integer_products, share_heads),
}


def rewrite(graph: Graph, target: Target, optimize: bool = True, product_type: DType | None = None) -> Graph:
    """With `product_type`, float products take operands of that 16-bit type."""
    if optimize:
        graph = normalized(graph)
    if product_type is not None:
        graph = apply_rule(graph, partial(autocast, product_type))
    return reduce(apply_rule, _BY_TARGET[target], graph) if optimize else graph


def normalized(graph: Graph) -> Graph:
    """After the rewrites that suit every target."""
    return reduce(apply_rule, _EVERYWHERE, graph)
