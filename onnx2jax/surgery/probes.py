"""The program for a `run` that asks for inner tensors, or edits some."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnx2jax.core import InputError
from onnx2jax.runtime.edits import Chains, EditFunction
from onnx2jax.runtime.program import Program
from onnx2jax.surgery.branches import opened
from onnx2jax.surgery.patterns import checked_patterns, chosen_tensors, matching_tensors

Edits: TypeAlias = Mapping[str, EditFunction]


@dataclass(frozen=True)
class _Probe:
    program: Program
    names: Sequence[str]  # of its outputs
    edits: Mapping[str, Sequence[str]]  # for each tensor that is edited, the patterns that match it


def probed(
    program: Program, outputs: Iterable[str] | None, edits: Edits | None
) -> tuple[Program, Sequence[str], Chains]:
    """The program, the names of its outputs, and the functions for each tensor that it edits.

    The program depends on the patterns alone, so a new function finds it compiled.
    """
    if outputs is None and edits is None:
        return program, [y.name for y in program.graph.outputs], {}
    wanted, functions = None if outputs is None else checked_patterns("outputs=", outputs), _checked(edits)
    key = wanted, tuple(functions)
    probe = program.views.get(key) or program.views.add(key, _probe(program, *key))
    assert isinstance(probe, _Probe)
    chains = {name: [functions[pattern] for pattern in patterns] for name, patterns in probe.edits.items()}
    return probe.program, probe.names, chains


def _checked(edits: Edits | None) -> Edits:
    if not isinstance(edits, Mapping | None):
        raise InputError(f"edits= takes a dict from tensor names to functions, not {type(edits).__name__}")
    for pattern, function in (edits or {}).items():
        if not isinstance(pattern, str):
            raise InputError(f"the keys of edits= are names or patterns, not {type(pattern).__name__}")
        if not callable(function):
            raise InputError(
                f'edits["{pattern}"] must be a function. To put a value in its place, use lambda x: value'
            )
    return edits or {}


def _probe(program: Program, outputs: Sequence[str] | None, edits: Sequence[str]) -> _Probe:
    """Builds the program for these patterns. An edit that no output depends on is left out."""
    program = opened(program, outputs or (), edits)
    names, chosen = [y.name for y in program.graph.outputs], program
    if outputs is not None:
        tensors = chosen_tensors("outputs=", outputs, program)
        names = list(tensors)
        chosen = program.with_options(replace(program.options, outputs=tuple(tensors.values())))
    patterns: dict[str, list[str]] = {}
    for pattern in edits:
        for same in matching_tensors("edits=", pattern, program).values():
            for name in filter(chosen.graph.last_use.__contains__, same):
                patterns.setdefault(name, []).append(pattern)
    for node in chosen.graph.nodes:  # only Gradient has a subgraph that repeats nodes of the main graph
        if repeated := [x for body in node.subgraphs for x in body.defined if x in patterns]:
            raise InputError(f'cannot edit "{repeated[0]}", since {node} differentiates through it')
    options = replace(chosen.options, edited=tuple(sorted(patterns)))
    return _Probe(chosen.with_options(options), names, patterns)
