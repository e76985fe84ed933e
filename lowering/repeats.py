"""Finds the runs of nodes that a graph repeats, as its layers do, so that each is traced only once."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from onnx2jax import core
from onnx2jax.core import Graph, Node

_MIN_NODES = 8  # a call of a jitted function takes as long to trace as a few ops


@dataclass(frozen=True)
class Repeat:
    """The core nodes of one ONNX node, when another ONNX node has a `body` with the same digest."""

    body: Graph
    origin: str


def in_steps(graph: Graph) -> list[Node | Repeat]:
    """The graph's nodes in an order that can run, with the repeated runs of them as one step each."""
    weights = [node for node in graph.nodes if isinstance(node.op, core.Weight)]
    rest = (node for node in graph.nodes if not isinstance(node.op, core.Weight))
    runs = [list(run) for _, run in groupby(rest, lambda node: node.origin)]
    lengths = Counter(map(len, runs))
    bodies = [_body(graph, run) if len(run) >= _MIN_NODES and lengths[len(run)] > 1 else None for run in runs]
    counts = Counter(body.digest for body in bodies if body)
    steps: list[Node | Repeat] = list(weights)
    for run, body in zip(runs, bodies, strict=True):
        steps += [Repeat(body, run[0].origin)] if body and counts[body.digest] > 1 else run
    return steps


def _body(graph: Graph, run: list[Node]) -> Graph:
    inside = set(run)
    inputs = dict.fromkeys(x for node in run for x in node.inputs if x.node not in inside)
    made = (y for node in run for y in node.outputs)
    return Graph(tuple(inputs), tuple(y for y in made if not inside.issuperset(graph.users.get(y, ()))))
