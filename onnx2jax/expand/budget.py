"""Keeps the work of loading in proportion to a model's number of nodes.

A few nodes can ask for much more: nested loops are expanded several times at each level, and a
sequence has a value for each item. Such a node is left open at load, and waits for a call.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from onnx2jax import core
from onnx2jax.core.graph import MAX_FOLDED_SIZE, MAX_PRECOMPUTED_SIZE, Op, meter
from onnx2jax.reader import OnnxNode

# A step is a core node, a visit to an ONNX node, or as much data as one folded constant may have.
FREE_STEPS = 10_000
STEPS_PER_NODE = 100


class Exhausted(Exception):
    """The budget is spent. This is not an Undecided, after which a control-flow operator would try again."""


class Budget:
    """The steps that an expansion may still take. Each new ONNX node adds some."""

    def __init__(self) -> None:
        self._steps = FREE_STEPS
        self._visited: set[int] = set()

    def visit(self, node: OnnxNode) -> None:
        if node.number not in self._visited:
            self._visited.add(node.number)
            self._steps += STEPS_PER_NODE
        self._spend(1)

    @contextmanager
    def metered(self) -> Iterator[None]:
        token = meter.set(self._charge)
        try:
            yield
        finally:
            meter.reset(token)

    def _charge(self, op: Op) -> None:
        size = min(op.value.size, MAX_PRECOMPUTED_SIZE) if isinstance(op, core.Constant) else 0
        self._spend(1 + size // MAX_FOLDED_SIZE)

    def _spend(self, steps: int) -> None:
        if steps > self._steps:
            raise Exhausted
        self._steps -= steps
