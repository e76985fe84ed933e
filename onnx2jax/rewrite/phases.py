"""Turns a core graph into a faster one that computes the same, in named phases.

In each phase the target's own rewrites run first, and then the common ones, each as one pass.
"""

from collections.abc import Mapping, Sequence

from onnx2jax import core, numerics
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.collector import uncollected
from onnx2jax.core.dtypes import DType
from onnx2jax.rewrite import cpu, gpu
from onnx2jax.rewrite.common.fold_affine import fold_affine
from onnx2jax.rewrite.common.integer_products import integer_products
from onnx2jax.rewrite.common.layout import sink_transposes
from onnx2jax.rewrite.common.packed_weights import packed_lookups, packed_products
from onnx2jax.rewrite.common.pads import fold_pads
from onnx2jax.rewrite.common.reciprocals import use_reciprocals
from onnx2jax.rewrite.common.recognise import recognise
from onnx2jax.rewrite.common.shared_heads import share_heads
from onnx2jax.rewrite.common.simplify import simplify
from onnx2jax.rewrite.kernels import make_kernels
from onnx2jax.rewrite.rules import Note, Rewrite, Site, apply_rewrite, only_on
from onnx2jax.rewrite.target import Target


@only_on(core.Composite)
def plain_form(node: Node, site: Site) -> Value | None:
    """Replaces a composite with its body, once the target has had its choice of forms."""
    return core.inline(node.op, node.inputs) if isinstance(node.op, core.Composite) else None


@only_on(core.SpareRows)
def drop_spare_rows(node: Node, site: Site) -> Value | None:
    """Drops the notes that only a kernel reads, so that other rewrites see their patterns."""
    return node.inputs[0] if isinstance(node.op, core.SpareRows) else None


_COMMON: Mapping[str, Sequence[Rewrite]] = {
    "recognise": (simplify, recognise, use_reciprocals),
    "heads": (share_heads,),
    "forms": (packed_products, packed_lookups, plain_form),
    "layout": (sink_transposes, simplify, fold_affine, fold_pads),
    "generated": (drop_spare_rows, simplify),
    "integers": (integer_products,),
    "choices": (),
    "storage": (),
}
_OWN = {"cpu": cpu.REWRITES, "gpu": gpu.REWRITES, "tpu": gpu.REWRITES}
_NEEDED = (plain_form, *gpu.NEEDED)  # these run also without optimization


@uncollected()
def rewrite(
    graph: Graph,
    target: Target,
    *,
    optimize: bool = True,
    product_type: DType | None = None,
    notes: dict[str, list[Note]] | None = None,
) -> Graph:
    """Runs all the phases and the passes of `numerics`, and returns the graph to lower.

    With `product_type`, float products take operands of that 16-bit type. `notes` is filled with what
    happened in each phase.
    """

    def run(graph: Graph, *phases: str) -> Graph:
        for phase in phases:
            log = None if notes is None else notes.setdefault(phase, [])
            if phase == "generated":
                graph = make_kernels(graph, target, log)
            for each in (*_OWN[target.platform].get(phase, ()), *_COMMON[phase]):
                if optimize or each in _NEEDED:
                    graph = apply_rewrite(graph, each, target, log)
        return graph

    # A graph with kernels is never differentiated.
    if target.kernels:
        graph = numerics.without_surrogates(graph)
    else:
        graph = numerics.trace_surrogates(apply_rewrite(graph, drop_spare_rows, target))
    graph = run(graph, "recognise", "heads", "forms", "layout")
    if product_type is not None:
        graph = numerics.autocast(graph, product_type)
    if target.kernels and numerics.has_float16(graph):  # a kernel converts float16, but computes in float32
        graph = apply_rewrite(numerics.widen_halves(graph, widen_products=True), simplify, target)
        return run(graph, "generated", "integers", "choices", "storage")
    graph = run(graph, *["generated"] * bool(target.kernels), "integers", "choices", "storage")
    if target.stores_halves:
        graph = numerics.store_halves(numerics.narrow_products(graph), product_type)
    return numerics.widen_halves(graph, target.stores_halves)


def normalized(graph: Graph, target: Target) -> Graph:
    """The graph with its composites inlined, and in the layout that the phases after "layout" get."""
    for each in (simplify, *_COMMON["forms"], *_COMMON["layout"]):
        graph = apply_rewrite(graph, each, target)
    return graph
