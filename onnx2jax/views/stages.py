"""The compiled programs of one call, each with its arguments, so that it can be run and read alone."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from onnx2jax.core import Graph, InputError
from onnx2jax.lowering import types
from onnx2jax.measuring.timing import Call, awaited
from onnx2jax.model import Model, Params
from onnx2jax.runtime.exact import exact_run
from onnx2jax.runtime.executable import executable_for
from onnx2jax.runtime.keys import FIXED_KEY


class Stage(NamedTuple):
    compiled: jax.stages.Compiled
    call: Call
    runs: int  # how often the model's call runs it


def _stage(function: jax.stages.Wrapped, arguments: Sequence[object], count: int = 1) -> Stage:
    compiled = function.lower(*arguments).compile()
    return Stage(compiled, awaited(compiled, *arguments), count)


def forward_stages(model: Model, inputs: Mapping[str, object]) -> tuple[list[Stage], list[Graph]]:
    """The programs of an exact direct call, and the graph of each step that ran."""
    program, weights = model._program, model._weights
    run = exact_run(program, weights, inputs)
    steps = [x for x in run.steps if not x.on_host]
    counts, stages = Counter(x.graph.digest for x in steps), []
    for step in {x.graph.digest: x for x in steps}.values():
        executable = executable_for(program.store, program.options, step.graph)
        given = [types.whole(run.slots[slot]) for slot in step.inputs]
        bound = executable.bound(weights, given, is_direct=True)
        arguments = [*bound.prepared.values(), *given]
        stages.append(_stage(executable.variant(bound.target).direct, arguments, counts[step.graph.digest]))
    return stages, [x.graph for x in steps]


def gradient_stage(model: Model, inputs: Mapping[str, object]) -> Stage:
    """Forward plus backward: the mean square of the float outputs, and its gradient for the params.

    A model without params gets the gradient for its float inputs.
    """
    arrays = {name: jnp.asarray(x) for name, x in inputs.items() if x is not None}
    moving = model.params or {name: x for name, x in arrays.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    if not moving:
        raise InputError("the model has no params and no float inputs, so it has no gradient")

    def loss(moving: Params, model: Model, arrays: Params) -> jax.Array:
        run: Callable[..., object] = model.with_params(moving).run if model.params else model.run
        outputs = jax.tree.leaves(run({**arrays, **({} if model.params else moving)}, rng_key=FIXED_KEY))
        floats = (
            y.astype(jnp.promote_types(y.dtype, "float32"))
            for y in outputs
            if jnp.issubdtype(y.dtype, jnp.floating)
        )
        return sum((jnp.mean(y * y) for y in floats), jnp.zeros(()))

    return _stage(jax.jit(jax.value_and_grad(loss)), [moving, model, arrays])
