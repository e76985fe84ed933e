"""Runs a step on the host, in NumPy: the ops on strings, maps and image files, which XLA has no form of."""

from collections.abc import Sequence
from typing import NoReturn

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, InputError, UnsupportedError
from onnx2jax.core.dtypes import STRING
from onnx2jax.runtime.faults import describe
from onnx2jax.runtime.inputs import Tensor
from onnx2jax.runtime.program import Program


def run_on_host(graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
    given = {x: np.asarray(array).astype(x.dtype) for x, array in zip(graph.inputs, inputs, strict=True)}
    arrays = core.evaluate_in_numpy(graph.outputs, given, lambda _: True)
    if stuck := next((node for node in graph.nodes if node.outputs[0] not in arrays), None):
        if isinstance(stuck.op, core.Check):
            raise InputError(describe(stuck, str(arrays[stuck.inputs[0]][~arrays[stuck.inputs[1]]][0])))
        raise UnsupportedError(
            f'node "{stuck.origin}": cannot apply {type(stuck.op).__name__} to these strings'
        )
    with jax.core.eval_context(), jax.enable_x64(True):
        return [arrays[y] if y.dtype == STRING else jax.numpy.asarray(arrays[y]) for y in graph.outputs]


def refuse_trace(program: Program, graph: Graph) -> NoReturn:
    node = next(node for node in graph.nodes if node.inputs)
    raise UnsupportedError(
        f'node "{node.origin}" works on strings, maps or images, so it runs on the host and cannot be under '
        f"jit, vmap or grad. Call the model directly, or end it earlier with {numeric_ending(program)}"
    )


def numeric_ending(program: Program) -> str:
    """The `load` that ends a model at the last tensors before its work on the host, as text for an error."""
    items, makers = program.expand_symbolic().items, {y: x for x in program.graph.nodes for y in x.outputs}
    on_host: set[core.Node] = set()
    for node in core.ancestors(x for item in items.values() for x in core.tensors_in(item)):
        if core.runs_on_host(node) or any(x.node in on_host for x in node.inputs):
            on_host.add(node)

    def is_numeric(name: str) -> bool:
        return isinstance(x := items.get(name), core.Value) and x.node.varies and x.node not in on_host

    seen, pending, ends = set[str](), [y.name for y in program.graph.outputs], list[str]()
    for name in pending:
        if name in makers and name not in seen:
            seen.add(name)
            ends += [name] * is_numeric(name)
            if not is_numeric(name):
                pending += [*filter(is_numeric, makers[name].outputs)] or makers[name].inputs
    return "load(..., outputs=[" + (", ".join(f'"{name}"' for name in ends[:8]) or "...") + "])"
