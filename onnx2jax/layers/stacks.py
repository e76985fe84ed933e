"""Finds the stacks of a graph: runs of equal layers, each of which feeds the next."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Node, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.layers.order import Order, is_weighted
from onnx2jax.layers.periods import Periodic, periodic_parts

Layer: TypeAlias = Sequence[Node]
Column: TypeAlias = tuple[Value, ...]  # the value at one place in each layer
_MAX_PATTERN = 8  # layers, after which those that alternate between shared values start over


class Operands(NamedTuple):
    """What the layers of a stack read, by the place where the first layer reads it."""

    carried: dict[Column, Column]  # what each layer reads, and what it makes for the next in its place
    shared: list[Value]
    own: list[Column]  # such as weights and caches


@dataclass(frozen=True, eq=False)
class Stack:
    """Layers whose nodes match one to one. A part of the graph that does not repeat is a stack of one."""

    layers: Sequence[Layer]

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for layer in self.layers for node in layer]

    def reads(self, place: int) -> list[Column]:
        """The operands of the node at this place in the layers."""
        return list(zip(*(layer[place].inputs for layer in self.layers), strict=True))

    def makes(self, place: int) -> list[Column]:
        return list(zip(*(layer[place].outputs for layer in self.layers), strict=True))

    @cached_property
    def operands(self) -> Operands:
        places, found = range(len(self.layers[0])), Operands({}, [], [])
        made = {column[0]: column for place in places for column in self.makes(place)}
        for column in dict.fromkeys(x for place in places for x in self.reads(place) if x[0] not in made):
            if len(set(map(_identity, column))) == 1:
                found.shared.append(column[0])
            elif column[1] in made:
                found.carried[column] = made[column[1]]
            else:
                found.own.append(column)
        return found

    def results(self, graph: Graph) -> list[Column]:
        """What the rest of the graph reads from the layers, apart from what the last one carries."""
        inside, carried = set(self.nodes), set(self.operands.carried.values())
        return [
            column
            for place in range(len(self.layers[0]))
            for column in self.makes(place)
            if not all(
                inside.issuperset(graph.users.get(y, ())) for y in column[: -1 if column in carried else None]
            )
        ]


def _identity(x: Value) -> Hashable:
    return x.op if isinstance(x.op, core.Constant) else x


def static_size(x: Value) -> int:
    """The number of elements, with each symbolic size taken as 1."""
    return prod(n for n in x.shape if isinstance(n, int))


def live_sums(nodes: Sequence[Node], graph: Graph, measure: Callable[[Value], int]) -> Array:
    """For the place before each node, the total measure of what these nodes hand across it."""
    places, changes = {node: i for i, node in enumerate(nodes)}, np.zeros(len(nodes) + 1, np.int64)
    for i, node in enumerate(nodes):
        for y in node.outputs:
            last = max((places[user] for user in graph.users.get(y, ()) if user in places), default=i)
            changes[i + 1] += measure(y)
            changes[last + 1] -= measure(y)
    return np.cumsum(changes[:-1])


@dataclass(frozen=True)
class Finder:
    """Divides the `steps` of a graph into stacks. Nodes match if their `token`s are equal.

    Any other node, such as a weight or an input, counts as an operand of the layer that reads it.
    """

    graph: Graph
    steps: Sequence[Node]
    token: Callable[[Node], Hashable]
    weighs: Callable[[Node], bool] = is_weighted  # true for the nodes of which a layer needs one
    least: int = 2  # the fewest nodes that a stack must repeat

    def stacks(self) -> list[Stack]:
        """All the steps, in an order in which they can run."""
        order = Order(self.graph, self.steps, self.weighs)
        stacks = self._divided(nodes := order.nodes())
        shared = [x for stack in stacks if stack.layers[1:] for x in stack.operands.shared]
        if (others := order.nodes(shared)) == nodes:
            return stacks
        return min(stacks, self._divided(others), key=lambda found: sum(len(x.layers[0]) for x in found))

    def _divided(self, nodes: Sequence[Node]) -> list[Stack]:
        owners: list[Stack | None] = [None] * len(nodes)
        for start, end, period in periodic_parts(map(self.token, nodes)):
            for is_free, group in groupby(range(start, end), lambda i: owners[i] is None):
                first, *rest = group
                if is_free and len(rest) + 1 >= max(2 * period, period + self.least):
                    for place, stack in self._within(nodes, Periodic(first, rest[-1] + 1, period)):
                        owners[place : place + len(stack.nodes)] = [stack] * len(stack.nodes)
        groups = groupby(zip(owners, nodes, strict=True), lambda pair: pair[0])
        return [owner or Stack([[node for _, node in group]]) for owner, group in groups]

    def _within(self, nodes: Sequence[Node], part: Periodic) -> Iterator[tuple[int, Stack]]:
        """The stacks in a periodic stretch, each with its place."""
        if not any(map(self.weighs, nodes[part.start : part.start + part.period])):
            return
        start = self._narrowest(nodes, part)
        places = range(start, part.end - part.period + 1, part.period)
        for layers in _wired_alike([nodes[i : i + part.period] for i in places]):
            stack = _by_pattern(layers)
            if stack.operands.carried and len(stack.nodes) - len(stack.layers[0]) >= self.least:
                yield start, stack
            start += len(layers) * part.period

    def _narrowest(self, nodes: Sequence[Node], part: Periodic) -> int:
        """Where the first layer starts: at a place that few values cross, such as a residual stream."""
        start, end, period = part
        window = nodes[start : start + 3 * period + 1]
        counts, sizes = (live_sums(window, self.graph, measure) for measure in (lambda _: 1, static_size))

        def cost(place: int) -> tuple[int, ...]:
            i, (before, after) = (
                min(place - start + period, len(window) - 1),
                nodes[place + period - 1 : place + period + 1],
            )
            is_natural = self.weighs(after) or len(self.graph.users[before.outputs[0]]) > 1
            return counts[i], -((end - place) // period), sizes[i], not is_natural, -place

        return min(range(start, min(start + period, end - 2 * period + 1)), key=cost)


def _wired_alike(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """Splits layers of equal nodes into runs, in which none reads a layer before the last one."""
    places = {
        y: (number, i, j)
        for number, layer in enumerate(layers)
        for i, node in enumerate(layer)
        for j, y in enumerate(node.outputs)
    }

    def wiring(number: int, first: int) -> list[tuple[int, int, int] | None]:
        """Where each operand comes from, as so many layers back. None is from before the layer `first`."""
        found = (places.get(x) for node in layers[number] for x in node.inputs)
        return [(number - x[0], x[1], x[2]) if x and x[0] >= first else None for x in found]

    first = 0
    while first < len(layers):
        end = first + 1
        usual = wiring(end, first) if end < len(layers) else []
        if wiring(first, first) == [None if x and x[0] else x for x in usual]:
            while end < len(layers) and wiring(end, first) == usual:
                end += 1
        yield list(layers[first:end])
        first = end


def _by_pattern(layers: Sequence[Layer]) -> Stack:
    """Joins layers that take turns at reading shared values, such as a local mask and a global one."""
    stack = Stack(layers)
    turns = [x for x in stack.operands.own if x[0].node.varies and len(set(x)) < len(x)]
    for size in range(2, min(_MAX_PATTERN, len(layers) // 2) + 1) if turns else ():
        if all(column[size:] == column[:-size] for column in turns):
            groups = (layers[i : i + size] for i in range(0, len(layers) - size + 1, size))
            return Stack([[node for layer in group for node in layer] for group in groups])
    return stack
