"""A model as a few blocks: its stacks of equal layers, and the parts between them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from onnx2jax import core
from onnx2jax.core import Node
from onnx2jax.layers.blocks import in_blocks
from onnx2jax.layers.stacks import Finder, Stack, static_size
from onnx2jax.reader import Declared, OnnxNode
from onnx2jax.reader.exporters import ModulePath, common_path
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.specs import TensorSpec

_LEAST_REPEATED = 6  # core nodes
_LISTED = 3  # operators, in the name of a block that has no module


class Layer(NamedTuple):
    name: str
    nodes: Sequence[OnnxNode]


@dataclass(frozen=True, eq=False)
class Block:
    """One layer, or a run of layers that are equal but for their weights."""

    name: str
    layers: Sequence[Layer]
    output: TensorSpec
    size: int  # the elements of one layer's weights
    form: Hashable  # equal for blocks that differ only in their sizes


class Outline(NamedTuple):
    blocks: Sequence[Block]
    edges: Sequence[tuple[Block | str, Block | str]]  # a string is the name of an input or an output


def _kind(node: Node) -> Hashable:
    """A node's op, without its sizes."""
    op = node.op.meaning if isinstance(node.op, core.Composite) else node.op
    return type(op).__name__, *(
        getattr(op, name, None) for name in ("name", "perm", "axis", "strides", "dilations")
    )


def _token(node: Node) -> Hashable:
    return _kind(node), *(tuple(n if isinstance(n, int) else None for n in x.shape) for x in node.inputs)


def outline_of(program: Program, modules: Mapping[OnnxNode, ModulePath]) -> Outline:
    """Finds the blocks from the graph's structure. `modules` names them, and joins a module's parts."""
    symbolic, names = program.expand_symbolic(), _Names(modules)
    graph = program.loaded_graph(symbolic)
    outer = {
        x.name: node for node in program.graph.nodes for body in node.subgraphs for x in body.all_nodes()
    }
    outer |= {node.name: node for node in program.graph.nodes}
    steps = [node for node in graph.nodes if node.varies and node.inputs]
    taken: set[OnnxNode] = set()  # a node of the file that a cut goes through counts for the first part

    def in_file(nodes: Sequence[Node]) -> list[OnnxNode]:
        return list(dict.fromkeys(outer[x.origin] for x in nodes if x.origin in outer))

    def module(stack: Stack) -> object:
        path = names.module(in_file(stack.nodes))
        numbered = [path[: i + 1] for i, part in enumerate(path) if part.isdecimal()]
        return numbered[-1] if numbered and not stack.layers[1:] else stack

    def block(stack: Stack) -> Block | None:
        layers = []
        for nodes in stack.layers:
            taken.update(own := [x for x in in_file(nodes) if x not in taken])
            layers.append(Layer(names.of(own), own))
        last = set(stack.layers[-1])
        ends = [
            x for x in stack.layers[-1] if not all(last.issuperset(graph.users.get(y, ())) for y in x.outputs)
        ]
        specs = [symbolic.spec(Declared(y)) for x in in_file(ends) for y in x.outputs if y]
        return _block(stack, layers, max(specs[::-1], key=_importance)) if specs and layers[0].nodes else None

    found = in_blocks(graph, Finder(graph, steps, _token, least=_LEAST_REPEATED).stacks())
    groups = [list(group) for _, group in groupby(found, module)]
    stacks = (
        Stack([[node for x in group for node in x.nodes]]) if group[1:] else group[0] for group in groups
    )
    blocks = list(filter(None, map(block, stacks)))
    return Outline(blocks, _edges(program, blocks))


def _importance(spec: TensorSpec) -> int:
    return math.prod(n for n in spec.shape or () if isinstance(n, int))


class _Names:
    """Names a group of nodes after its modules, without the modules that hold the whole model."""

    def __init__(self, modules: Mapping[OnnxNode, ModulePath]) -> None:
        start = len(common_path(filter(None, modules.values())))
        self._paths = {node: path[start:] for node, path in modules.items()}
        self._totals = self._counts(modules)

    def _counts(self, nodes: Iterable[OnnxNode]) -> Counter[ModulePath]:
        return Counter(
            path[:depth] for path in map(self._paths.__getitem__, nodes) for depth in range(1, len(path) + 1)
        )

    def module(self, nodes: Sequence[OnnxNode]) -> ModulePath:
        """The innermost module that has most of the nodes."""
        named = sum(bool(self._paths[x]) for x in nodes)
        held = (
            path for path, count in self._counts(nodes).items() if count > max(0.8 * named, len(nodes) / 3)
        )
        return max(held, key=len, default=())

    def of(self, nodes: Sequence[OnnxNode]) -> str:
        """That module, or its children if the nodes are a small part of it, or the commonest operators."""
        path, counts = self.module(nodes), self._counts(nodes)
        parts = [x[-1] for x in counts if x[:-1] == path]
        if parts and (not path or (not path[-1].isdecimal() and 2 * counts[path] < self._totals[path])):
            return ".".join((*path, ", ".join(parts[:_LISTED]) + ", …" * bool(parts[_LISTED:])))
        return ".".join(path) or ", ".join(
            x for x, _ in Counter(x.op_type for x in nodes).most_common(_LISTED)
        )


def _block(stack: Stack, layers: list[Layer], output: TensorSpec) -> Block:
    first = stack.layers[0]
    fixed = core.ancestors(x for node in first for x in node.inputs if not x.node.varies)
    size = sum(static_size(x.outputs[0]) for x in fixed if isinstance(x.op, core.Weight))
    names = {x.name for x in layers}
    name = ".".join(common_path(tuple(x.split(".")) for x in names)) or layers[0].name
    name = "layers" if layers[1:] and name.isdecimal() else name
    if len(names) < len(layers):
        layers = [Layer(f"{name} {i}", x.nodes) for i, x in enumerate(layers)]
    return Block(name, layers, output, size, tuple(map(_kind, first)))


def _edges(program: Program, blocks: Sequence[Block]) -> list[tuple[Block | str, Block | str]]:
    """Which block reads the elements of which. Reading only a shape makes no edge."""
    owners = {node: block for block in blocks for layer in block.layers for node in layer.nodes}
    sources: dict[str, Iterable[Block | str]] = {name: [name] for name in program.positional}
    edges: dict[tuple[Block | str, Block | str], None] = {}
    for node in (x for x in program.graph.nodes if x.operator not in ("Shape", "Size")):
        read = dict.fromkeys(x for name in node.needs for x in sources.get(name, ()))
        if block := owners.get(node):
            edges |= {(x, block): None for x in read if x is not block}
        sources |= dict.fromkeys(node.outputs, [block] if block else read)
    edges |= {
        (x, y.name): None for y in program.graph.outputs for x in sources.get(y.name, ()) if x != y.name
    }
    return list(edges)
