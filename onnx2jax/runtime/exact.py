"""Runs a call on its exact sizes, by walking its plan."""

from collections.abc import Hashable, Mapping, Sequence
from typing import cast

import jax

from onnx2jax.core import Node, ShapeError, Undecided
from onnx2jax.lowering import disk
from onnx2jax.runtime import faults
from onnx2jax.runtime.edits import Chains, edited
from onnx2jax.runtime.executable import executable_for, run_checked, run_traced
from onnx2jax.runtime.host import refuse_trace, run_on_host
from onnx2jax.runtime.inputs import Arguments, Tensor, is_traced
from onnx2jax.runtime.keys import FIXED_KEY, Slots
from onnx2jax.runtime.plan import Edit, Ending, Position, Step, following
from onnx2jax.runtime.planner import Planner
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.stored_plans import Path, recall_plan
from onnx2jax.runtime.weights import Weights


class ExactRun:
    """The state of one call. Where it leaves the known plan, the planner takes over and adds steps."""

    def __init__(
        self,
        program: Program,
        weights: Weights,
        arguments: Arguments,
        slots: Slots,
        edits: Chains | None = None,
    ) -> None:
        self.program, self.weights, self.arguments, self.slots = program, weights, arguments, slots
        self.steps: list[Step] = []
        self.has_planned = False
        self._edits = edits or {}
        self._trail: list[Position] = [arguments.signature]
        self._faults: list[tuple[jax.Array, Sequence[Node]]] = []  # traced codes, each with its checks

    def outputs(self) -> Sequence[object]:
        program, signature = self.program, self.arguments.signature
        if following(program.store, signature) is None and disk.folder() and self._has_storable_plan():
            self.has_planned = True
            recall_plan(program, signature, self._path)
        outputs = [assemble(self.slots) for assemble in self._walk()]
        return faults.marked_outputs(outputs, self._faults) if self._faults else outputs

    def _has_storable_plan(self) -> bool:
        """Whether the plan depends on the file, the options and the signature alone, and not on a trace."""
        options = self.program.options
        is_traced_call = self.weights.is_traced or any(map(is_traced, self.slots.values()))
        return options.is_storable and not (options.edited or self.arguments.sizes or is_traced_call)

    def _path(self) -> Path:
        ending = self._walk()
        return cast(list[tuple[Step, Hashable]], self._trail[1:]), ending

    def _walk(self) -> Ending:
        """Runs the steps that are left."""
        while isinstance(ending := following(self.program.store, self._trail[-1]), Step | Edit):
            self._run(ending)
        if ending is None:
            self.has_planned = True
            try:
                ending = Planner(self.program, self.arguments, self.slots, self._trail, self._run).plan()
            except Undecided as error:
                advice = "This cannot be exported with symbolic sizes: fix that axis, or give it a constraint"
                raise ShapeError(f"{error}. {advice}") from None
        return ending

    def _run(self, step: Step | Edit) -> None:
        slots, arguments = self.slots, self.arguments
        if isinstance(step, Edit):
            slots[step.output] = edited(step, self._edits, slots[step.input], self.program.options.context)
            self._trail.append((step, arguments.type_of(slots[step.output], step.dtype)))
            return
        slots.update(step.constants)
        inputs = [slots[slot] for slot in step.inputs]
        traced = bool(arguments.sizes) or any(map(is_traced, inputs))
        if step.on_host and traced:
            refuse_trace(self.program, step.graph)
        results = run_on_host(step.graph, inputs) if step.on_host else self._execute(step, inputs, traced)
        slots.update(zip(step.outputs, results, strict=True))
        self.steps.append(step)
        self._trail.append((step, step.outcome(results)))

    def _execute(self, step: Step, inputs: Sequence[Tensor], has_tracers: bool) -> Sequence[Tensor]:
        store, options, weights = self.program.store, self.program.options, self.weights
        executable = executable_for(store, options, step.graph)
        uses_traced = weights.is_traced and any(map(weights.has_tracer, step.graph.weights))
        if has_tracers or uses_traced:
            outputs, fault = run_traced(store, executable, weights, inputs, self.arguments.sizes)
            self._faults += [] if fault is None else [(fault, executable.checks)]
            return outputs
        return run_checked(store, options, executable, weights, inputs)


def exact_run(program: Program, weights: Weights, inputs: Mapping[str, object]) -> ExactRun:
    """Makes an exact call, and gives its state, with the steps that it took."""
    arguments = program.checked(inputs)
    run = ExactRun(program, weights, arguments, Slots(arguments.arrays, FIXED_KEY))
    run.outputs()
    return run
