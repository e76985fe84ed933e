"""Expands a model for its source: on symbolic sizes, and before the rewrites of any target."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import jax

from onnx2jax import core, numerics
from onnx2jax.core import (
    Dim,
    DynamicShapeError,
    Graph,
    TensorType,
    Undecided,
    UnsupportedError,
    Value,
    dtypes,
)
from onnx2jax.expand import Operators
from onnx2jax.expand.bounded import BoundedExpansion
from onnx2jax.lowering import Context
from onnx2jax.padding import Definitions, symbols_in
from onnx2jax.reader import OnnxNode
from onnx2jax.rewrite.common.layout import sink_transposes
from onnx2jax.rewrite.common.pads import fold_pads
from onnx2jax.rewrite.common.recognise import recognise
from onnx2jax.rewrite.common.simplify import simplify
from onnx2jax.rewrite.phases import plain_form
from onnx2jax.rewrite.rules import Site, apply_rewrite
from onnx2jax.rewrite.target import GPU
from onnx2jax.runtime.bounded.program import expand_bounded
from onnx2jax.runtime.implied_sizes import implied_sizes
from onnx2jax.runtime.inputs import Form, Slot
from onnx2jax.runtime.program import Program

_LONGEST = 2**28  # the limit on an axis, which proves that sums of sizes fit in 32 bits
_TYPICAL = 64  # the size that decides, where an operator chooses by one


@dataclass(frozen=True)
class SourceGraph:
    graph: Graph  # its outputs are the model's, and then the `claims` on its data
    slots: Sequence[Slot]  # of the graph's inputs
    structure: jax.tree_util.PyTreeDef
    claims: int
    definitions: Definitions  # the sizes that are computed from those of the inputs
    margins: Sequence[Dim]  # the sizes that a choice has taken not to be negative
    choices: Sequence[Value]  # and the other conditions on sizes that one has taken to hold
    is_wide: bool  # whether it needs 64-bit types


class _Expansion(BoundedExpansion):
    """Tells the guards that chose a path from those which every valid call meets, and keeps its place."""

    def __init__(self, custom: Operators, hints: Mapping[str, int]) -> None:
        super().__init__(custom, hints)
        self.asked: set[core.Size] = set()
        self.current: OnnxNode | None = None

    def hint(self, size: Dim) -> int:
        self.asked.update((size, -1 - size))
        return super().hint(size)

    def expand_node(self, node: OnnxNode, items: ChainMap[str, core.Item]) -> None:
        self.current = node if len(self.frames) == 1 else self.current
        super().expand_node(node, items)


def source_graph(program: Program, sizes: Mapping[str, int]) -> SourceGraph:
    """The graph to write, with these of the inputs' sizes fixed. It raises if there is no plain JAX form."""
    program = program.with_options(replace(program.options, dtype=None))
    forms = _forms(program, {**implied_sizes(program), **sizes})
    hints = {
        str(n): _TYPICAL
        for x in forms.values()
        if isinstance(x, TensorType)
        for n in x.shape
        if isinstance(n, Dim)
    }
    expansion = _Expansion(program.operators, hints)
    try:
        with jax.enable_x64(True):
            model = expand_bounded(program, tuple(forms.items()), hints, expansion)
    except Undecided as error:
        advice = "" if "outputs=" in str(error) else f". {_advice(program, expansion.current)}"
        raise UnsupportedError(f"the model has no plain JAX form: {error}{advice}") from None
    guarded = model.guarded
    graph = Graph(guarded.graph.inputs, (*model.outputs, *guarded.claims))
    _refuse_other_ops(program, graph, guarded.definitions)
    checked = numerics.narrow_integers(numerics.discharge_checks(graph)[0], narrow_weights=True)
    computed = (x for x in checked.all_nodes() if not _only_widens(x))
    is_wide = any(Context().is_wide(y) for node in computed for y in node.outputs)
    margins = [x for x in guarded.guards if x in expansion.asked]
    parts = list(model.slots.values()), model.structure, len(guarded.claims), guarded.definitions
    return SourceGraph(_tidied(graph), *parts, margins, guarded.choices, is_wide)


def _only_widens(node: core.Node) -> bool:
    return (
        isinstance(node.op, core.Convert)
        and node.inputs[0].dtype in (dtypes.INT32, dtypes.UINT32)
        and dtypes.is_integer(node.op.dtype)
    )


def _forms(program: Program, sizes: Mapping[str, int]) -> dict[str, Form]:
    """The type of each input. As in any JAX function, 64-bit integers arrive in 32 bits."""
    forms: dict[str, Form] = {}
    for x in program.signature[0]:
        if x.kind == "optional":
            forms[x.name] = None
        elif x.kind != "tensor" or x.dtype is None or x.dtype == dtypes.STRING:
            raise UnsupportedError(
                f"JAX has no type for input {x}. Start the model later, with model.cut(inputs=[...])"
            )
        elif x.shape is None:
            raise UnsupportedError(
                f'input "{x.name}" has no rank. Give it one with load(..., input_shapes=...)'
            )
        else:
            dtype = {dtypes.INT64: dtypes.INT32, dtypes.UINT64: dtypes.UINT32}.get(x.dtype, x.dtype)
            shape = (
                n if isinstance(n, int) else sizes.get(str(n), core.symbol(str(n), 0, _LONGEST))
                for n in x.shape
            )
            forms[x.name] = TensorType(dtype, tuple(shape))
    return forms


def _refuse_other_ops(program: Program, graph: Graph, definitions: Definitions) -> None:
    makers = {
        inner.name: node
        for node in program.graph.nodes
        for body in node.subgraphs
        for inner in body.all_nodes()
    }
    makers |= {node.name: node for node in program.graph.nodes}
    used = {name for node in graph.nodes for name in symbols_in(node)}
    for name, x in definitions.items():
        if name in used and x.value is not None and (x.value.node.varies or Graph((), (x.value,)).weights):
            raise DynamicShapeError(
                f'the model has no plain JAX form: a size in node "{x.origin}" depends on data. '
                + _advice(program, makers.get(x.origin))
            )
    for node in (x for x in graph.all_nodes() if isinstance(x.op, core.Custom)):
        raise UnsupportedError(
            f'the model has no plain JAX form: node "{node.origin}" is a custom operator. '
            + _advice(program, makers.get(node.origin))
        )


def _advice(program: Program, node: OnnxNode | None) -> str:
    """How to end the model before a node."""
    made = {y for x in program.graph.nodes if x.operator != "Constant" for y in x.outputs}
    names = ", ".join(f'"{x}"' for x in dict.fromkeys(node.needs if node else ()) if x in made)
    return f"End it earlier with load(..., outputs=[{names or '...'}])"


def _drop_checks(node: core.Node, site: Site) -> Value | None:
    return node.inputs[0] if isinstance(node.op, core.Check | core.Barrier) else None


def _tidied(graph: Graph) -> Graph:
    """Finds composites, and cancels the transposes around convolutions."""
    graph = numerics.trace_surrogates(graph)
    has_halves = any(
        y.dtype in dtypes.HALF_FLOATS for node in graph.all_nodes() for y in (*node.inputs, *node.outputs)
    )
    for_images = (
        [] if {core.Conv, core.ConvTranspose}.isdisjoint(graph.kinds) else [sink_transposes, fold_pads]
    )
    for rewrite in (_drop_checks, simplify, recognise, *[plain_form] * has_halves, *for_images, simplify):
        graph = apply_rewrite(graph, rewrite, GPU)
    return numerics.widen_halves(graph)
