"""One call of a model: check the arguments, choose a plan for their signature, and run it."""

import weakref
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np

from onnx2jax.core import TensorType
from onnx2jax.lowering.types import whole
from onnx2jax.runtime.bounded.direct import DirectCalls
from onnx2jax.runtime.edits import Chains
from onnx2jax.runtime.exact import ExactRun
from onnx2jax.runtime.executable import executable_for
from onnx2jax.runtime.inputs import Tensor, converted, in_trace, is_traced, moving_freely, protected
from onnx2jax.runtime.keys import Slots
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.weights import Shortcut, Weights

MANY_SHAPES = 16
_MAX_SHORTCUTS = 64


def call(
    program: Program,
    weights: Weights,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    key: object,
    edits: Chains | None = None,
) -> Sequence[object]:
    """Runs a model. A call like an earlier one that was a single program goes straight to that program."""
    given = (*args, *kwargs.values()) if kwargs else args
    kinds = _kinds(program, given, kwargs) if key is None and not edits else None
    if (shortcut := weights.shortcuts.get(kinds)) and (outputs := shortcut(*given)):
        return outputs
    return _call(program, weights, program.named(args, kwargs), key, edits, kinds)


@moving_freely
def _call(
    program: Program,
    weights: Weights,
    inputs: Mapping[str, object],
    key: object,
    edits: Chains | None,
    kinds: Hashable,
) -> Sequence[object]:
    arguments = program.checked(inputs)
    slots = Slots(arguments.arrays, key)
    # An edit may bring in a tracer, and its function must see true shapes.
    is_direct, must_wait = not (edits or weights.is_traced or any(map(is_traced, slots.values()))), False
    for slot, array in slots.items():
        slots[slot], is_lent = protected(array, is_direct)
        must_wait |= is_lent

    calls = program.store.planned(DirectCalls, DirectCalls) if is_direct and program.options.buckets else None
    if calls and (padded := calls.run_in_buckets(program, weights, arguments.signature, slots)) is not None:
        return padded

    run = ExactRun(program, weights, arguments, slots, edits)
    outputs = run.outputs()
    if run.has_planned:
        if calls:
            calls.note_planning(arguments.signature)
        if next(program.expansions) == MANY_SHAPES:
            obstacle = "an edit needs true shapes" if edits else calls.obstacle if calls else None
            _warn_of_shapes(program, obstacle, is_direct)
    if must_wait:
        jax.block_until_ready(list(slots.values()))
    if kinds is not None and (shortcut := _shortcut(run, inputs, outputs)):
        if len(weights.shortcuts) >= _MAX_SHORTCUTS:
            weights.shortcuts.clear()
        weights.shortcuts[kinds] = shortcut
    return outputs


def _warn_of_shapes(program: Program, obstacle: str | None, is_direct: bool) -> None:
    cost = f"the model has been compiled for {MANY_SHAPES} different shapes, and each new one costs time"
    if obstacle is not None:
        program.warn_once(f"{cost}. It cannot be padded: {obstacle}")
    elif not is_direct:
        program.warn_once(f"{cost}. With model.padded(...), one program serves all sizes up to a bound")


def _kinds(program: Program, given: Sequence[object], kwargs: Mapping[str, object]) -> Hashable:
    """All that a call's checks, plan and target depend on, or None if it can have no shortcut."""
    if in_trace() or getattr(jax.config, "jax_transfer_guard_host_to_device", None) not in (None, "allow"):
        return None
    settings = jax.enable_x64.value, jax.default_device.value, jax.default_matmul_precision.value
    parts: list[object] = [program.digest, *settings, jax.debug_nans.value, *kwargs]
    for x in given:
        if type(x) is np.ndarray:
            parts += x.shape, x.dtype
        elif isinstance(x, jax.Array):
            parts += x.aval, x.sharding
        else:
            return None
    return tuple(parts)


def _shortcut(run: ExactRun, inputs: Mapping[str, object], outputs: Sequence[object]) -> Shortcut | None:
    """Repeats a call that was one run of one executable. It gives no outputs where it cannot."""
    program, weights, slots = run.program, run.weights, run.slots
    forms = {name: form for name, form in run.arguments.forms.items() if isinstance(form, TensorType)}
    if len(run.steps) != 1 or forms.keys() != inputs.keys():
        return None
    step, context = run.steps[0], program.options.context
    if step.on_host or step.reads or [id(slots[slot]) for slot in step.outputs] != list(map(id, outputs)):
        return None
    places = {(name, 0): (i, name, program.accepted[name].dtype) for i, name in enumerate(inputs)}
    order = [(*places[slot], slots[slot].dtype) for slot in step.inputs if isinstance(slot, tuple)]
    if len(order) < len(step.inputs):  # it also takes a key
        return None
    executable = executable_for(program.store, program.options, step.graph)
    operands = [whole(slots[slot]) for slot in step.inputs]
    bound = executable.bound(weights, operands, is_direct=True)
    prepared, count = tuple(bound.prepared.values()), len(outputs)
    # Only the store keeps it alive.
    compiled = weakref.ref(executable.direct(bound.target, [*prepared, *operands]))
    may_fail = bool(executable.checks) and executable.graph.outputs[-1].node.varies

    def repeat(*given: Tensor) -> Sequence[object]:
        arrays, must_wait = [], False
        for i, name, declared, held in order:
            x = given[i]
            if declared is not None and not x.dtype == held == declared:
                x = converted(name, x, declared, context)
            if x.dtype != held:
                return ()
            x, is_lent = protected(x, can_wait=True)
            arrays.append(whole(x) if held.itemsize >= 8 else x)
            must_wait |= is_lent
        results: Sequence[jax.Array] = direct(*prepared, *arrays) if (direct := compiled()) else ()
        if results and may_fail and np.asarray(results[-1]):
            return ()
        if results and must_wait:
            results[0].block_until_ready()
        return results[:count]

    return repeat
