"""Cuts out the part of a graph that lies between some of its tensors."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from onnx2jax import core
from onnx2jax.core import InputError
from onnx2jax.expand.symbolic import describe
from onnx2jax.reader import Declared, OnnxGraph, OnnxModel, OnnxNode, pruned
from onnx2jax.reader.building import Names
from onnx2jax.runtime.program import Program, Symbolic
from onnx2jax.surgery.branches import opened
from onnx2jax.surgery.patterns import checked_patterns, chosen_tensors, matching_tensors


@dataclass(frozen=True)
class Cut:
    """Keeps the part of a graph from `inputs` to `outputs`. The old inputs that it still needs come last."""

    inputs: tuple[Declared, ...]
    outputs: tuple[Declared, ...]

    def __call__(self, model: OnnxModel) -> OnnxModel:
        given, names = {x.name for x in self.inputs}, Names.of(model)

        def stepped_aside(node: OnnxNode) -> OnnxNode:
            """Renames the outputs of a node that are now inputs. The node may still be needed for others."""
            return replace(node, outputs=tuple(names.new(y) if y in given else y for y in node.outputs))

        part = pruned(replace(model.graph, outputs=self.outputs), given)
        needed = part.last_use.keys() - given
        inputs = (*self.inputs, *(x for x in part.inputs if x.name in needed))
        weights = {name: weight for name, weight in model.weights.items() if name in needed}
        return replace(
            model,
            graph=OnnxGraph(inputs, tuple(map(stepped_aside, part.nodes)), self.outputs),
            weights=weights,
            main_weights=tuple(name for name in model.main_weights if name in weights),
        )


def cut(program: Program, inputs: Iterable[str] | None, outputs: Iterable[str] | None) -> Program:
    first = () if inputs is None else checked_patterns("inputs=", inputs)
    last = () if outputs is None else checked_patterns("outputs=", outputs)
    program = opened(program, last, first)
    found = (same for pattern in first for same in matching_tensors("inputs=", pattern, program).values())
    starts = dict.fromkeys(x for same in found for x in same)
    ends = [*chosen_tensors("outputs=", last, program).values()] or [y.name for y in program.graph.outputs]
    symbolic = program.expand_symbolic()
    stated = {x.name: x for x in (*program.graph.outputs, *program.graph.inputs)}
    change = Cut(
        tuple(program.accepted.get(x) or _declared(symbolic, stated.get(x, Declared(x))) for x in starts),
        tuple(_declared(symbolic, stated.get(y, Declared(y))) for y in dict.fromkeys(ends)),
    )
    graph = change(program.model).graph
    if idle := [x for x in starts if x not in graph.last_use and x not in program.accepted]:
        raise InputError(
            f'inputs= names "{idle[0]}", but the outputs do not depend on it, or only through other inputs. '
            "Leave it out"
        )
    old, kept = program.options, {x.name for x in graph.inputs} - starts.keys()
    options = replace(
        old,
        outputs=None,
        constants={name: x for name, x in old.constants.items() if name in kept},
        input_shapes={name: x for name, x in old.input_shapes.items() if name in kept},
    )
    return program.changed(change, options, program.roles, {})


def _declared(symbolic: Symbolic, stated: Declared) -> Declared:
    """A tensor's type as it is inferred, or failing that as the file states it."""
    item = symbolic.items.get(stated.name)
    if isinstance(item, core.Value):
        shape = tuple(n if isinstance(n, int) else str(n) for n in item.shape)
        return Declared(stated.name, dtype=item.dtype, shape=shape)
    if stated.dtype is not None:
        return stated
    return symbolic.unknown.get(stated.name, stated) if item is None else describe(stated.name, item)
