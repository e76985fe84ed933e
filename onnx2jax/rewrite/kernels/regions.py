"""Finds the nodes that one kernel computes together, and writes them as a formula."""

import heapq
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Value
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, DType
from onnx2jax.core.kernels.formulas import TYPES, Formula, Given, Number, Step, is_step
from onnx2jax.core.kernels.views import Run, View, merged
from onnx2jax.rewrite.kernels.operands import Operands, unwidened
from onnx2jax.rewrite.kernels.strides import Strided, readings

MAX_NODES = 48


def is_sized(node: Node) -> bool:
    sizes = [size for x in (*node.inputs, *node.outputs) for size in x.shape]
    return core.is_static(sizes) and 0 not in sizes


def is_in_place(node: Node) -> bool:
    """Whether the node leaves each element as it is, and where it is."""
    if isinstance(node.op, core.Transpose):
        moved = [axis for axis in node.op.perm if node.inputs[0].shape[axis] != 1]
        return moved == sorted(moved)
    return isinstance(node.op, core.Reshape | core.SpareRows) or node.op == core.Unary("stop_gradient")


def is_elementwise(node: Node) -> bool:
    """Whether a formula computes the node, or can pass over it."""
    return node.outputs[0].dtype in TYPES if is_in_place(node) else is_step(node)


def row_length(node: Node) -> int | None:
    """The length of the rows that the node reduces, or that it fills with one number each, if it does."""
    (x, *_), y = node.inputs or (None,), node.outputs[0]
    match node.op:
        case _ if x is None or not is_sized(node):
            return None
        case core.Reduce("sum" | "max" | "min", axes) if x.dtype == FLOAT32 and axes:
            is_last = all(size == 1 or axis in axes for axis, size in enumerate(x.shape) if axis > min(axes))
            return int(x.size // y.size) if is_last else None
        case core.Softmax(axis, log=False) if x.dtype == FLOAT32 and core.product(x.shape[axis + 1 :]) == 1:
            return int(x.shape[axis])
        case core.Broadcast() if x.dtype in TYPES and (spread := Strided.whole(x).after(y)):
            length = int(y.size // x.size)
            return length if spread.runs == merged([Run(int(x.size), 1), Run(length, 0)]) else None
    return None


@dataclass
class Region:
    """Nodes whose results are used only among them, apart from that of the last one, `root`."""

    root: Node
    nodes: set[Node] = field(default_factory=set)

    @staticmethod
    def grown(
        graph: Graph, root: Node, takes: Callable[[Node], bool], taken: Container[Node] = ()
    ) -> "Region":
        """The largest region of nodes that `takes` accepts. It is asked about later nodes first."""
        region, pending, seen, inputs = Region(root), [(-root.serial, root)], {root}, set(graph.inputs)
        while pending and len(region.nodes) < MAX_NODES:
            _, node = heapq.heappop(pending)
            is_private = node is root or all(
                region.nodes.issuperset(graph.users.get(y, ())) for y in node.outputs
            )
            if is_private and node.varies and node not in taken and is_sized(node) and takes(node):
                region.nodes.add(node)
                for x in node.inputs:
                    if x.node not in seen and x not in inputs:
                        seen.add(x.node)
                        heapq.heappush(pending, (-x.node.serial, x.node))
        return region

    def from_on(self, first: Callable[[Node], bool]) -> "Region":
        """The part of the region that depends on the nodes for which `first` holds."""
        kept = set[Node]()
        for node in sorted(self.nodes, key=lambda node: node.serial):
            if first(node) or any(x.node in kept for x in node.inputs):
                kept.add(node)
        return Region(self.root, kept)


def without_leading_moves(region: Region, products: Container[Node] = ()) -> Region:
    """Leaves out the reshapes and broadcasts of operands, through which a kernel reads by itself."""
    return region.from_on(
        lambda x: is_step(x) or isinstance(x.op, core.Reduce | core.Softmax) or x in products
    )


class FormulaWriter:
    """Writes a region's steps on `rows` rows of `columns` elements. `new` has each operand's new value."""

    def __init__(self, operands: Operands, rows: int, columns: int, new: Mapping[Value, Value]) -> None:
        self._operands, self._rows, self._columns, self._new = operands, rows, columns, new
        self._steps: dict[Step, int] = {}

    def write(self, region: Region, result: Value, given: Value | None = None) -> Formula:
        """The formula of `result`. The kernel itself supplies the value `given`."""
        places: dict[Value, int] = {} if given is None else {given: self._add(Given(), given.dtype)}

        def place(x: Value) -> int:
            if x not in places and x.node in region.nodes:
                needed = x.inputs[:1] if isinstance(x.op, core.SpareRows) else x.inputs
                places[x] = self._node(x.node, *map(place, needed))
            elif x not in places:
                places[x] = self._read(x)
            return places[x]

        last = place(result)
        return tuple(self._steps)[: last + 1]

    def _add(self, op: Op | Number | Given | View, dtype: DType, *operands: int) -> int:
        return self._steps.setdefault(Step(op, operands, dtype), len(self._steps))

    def _node(self, node: Node, *xs: int) -> int:
        dtype = node.outputs[0].dtype
        match node.op:
            case core.Softmax():
                below = self._add(
                    core.Binary("sub_peak"), dtype, *xs, self._add(core.Peak("max", ()), dtype, *xs)
                )
                powers, one = self._add(core.Unary("exp"), dtype, below), self._number(np.float32(1), dtype)
                share = self._add(
                    core.Binary("div"), dtype, one, self._add(core.Reduce("sum", ()), dtype, powers)
                )
                return self._add(core.Binary("mul"), dtype, powers, share)
            case core.Reduce(name):
                return self._add(type(node.op)(name, ()), dtype, *xs)
        return self._add(node.op, dtype, *xs) if is_step(node) else xs[0]

    def _number(self, value: np.generic, dtype: DType) -> int:
        return self._add(
            Number(int(value.astype(FLOAT32).view(np.int32) if dtype.kind == "f" else value)), dtype
        )

    def _read(self, old: Value) -> int:
        x = unwidened(self._new.get(old, old), FLOAT16)  # loading it widens it
        if (source := next(readings(x)).source).size == 1 and source.data is not None:
            return self._number(np.asarray(source.data, x.dtype).flat[0], old.dtype)
        if x.size != self._rows * self._columns:  # it has one number for each row
            x = core.broadcast_to(core.reshape(x, (self._rows, 1)), (self._rows, self._columns))
        return self._add(self._operands.view(x, [self._columns], lambda steps: steps[0] in (0, 1)), old.dtype)
