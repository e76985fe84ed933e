"""A signature's first plan in the cache on disk, which spares a second process the expansion."""

import pickle
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter

from onnx2jax import core
from onnx2jax.core import Graph
from onnx2jax.core.graph import next_serial
from onnx2jax.lowering import disk
from onnx2jax.runtime.inputs import Signature
from onnx2jax.runtime.plan import Ending, Position, Step, add_to_plan, following
from onnx2jax.runtime.program import Program

_MAX_STEPS = 64  # a longer path is a loop's, which other data would soon leave

Path = tuple[Sequence[tuple[Step, Hashable]], Ending]  # each step with what was read after it


def recall_plan(program: Program, signature: Signature, plan: Callable[[], Path]) -> None:
    """Adds an earlier process's path to the program's plans. With none, it stores what `plan` gives."""
    key = program.digest, program.types, signature, program.options.context
    stored = disk.remembered(lambda: key, lambda: _packed(plan()))
    if not stored or following(program.store, signature) is not None:
        return
    nodes, (steps, ending) = pickle.loads(stored)
    for node in nodes:
        node.serial = next_serial()
    position: Position = signature
    for step, outcome in steps:
        position = add_to_plan(program.store, position, step), outcome  # type: ignore[assignment]
    add_to_plan(program.store, position, ending)


def _packed(path: Path) -> bytes:
    """Pickles a path. It gives no bytes for a long one, or one with ops on the host, which are closures.

    The nodes go first, each after its operands, or pickle would recurse as deep as the graph is.
    """
    steps = [step for step, _ in path[0]]
    if len(steps) > _MAX_STEPS or any(step.on_host for step in steps):
        return b""
    nodes, graphs = set[core.Node](), list[Graph](step.graph for step in steps)
    for graph in graphs:
        new = core.ancestors((*graph.inputs, *graph.outputs), among=lambda node: node not in nodes)
        nodes.update(new)
        graphs += [body for node in new for body in node.op.bodies.values()]
    return pickle.dumps((sorted(nodes, key=attrgetter("serial")), path))
