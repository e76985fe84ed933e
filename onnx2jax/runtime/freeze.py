"""Prepares a model's weights ahead of any call."""

from collections.abc import Mapping

from onnx2jax import core
from onnx2jax.rewrite import normalized
from onnx2jax.rewrite.sample_sizes import with_sample_sizes
from onnx2jax.runtime.call import Runtime
from onnx2jax.runtime.inputs import Tensor
from onnx2jax.runtime.stage import DeviceStage, target_of
from onnx2jax.runtime.weights import Weights


def frozen_weights(
    runtime: Runtime, weights: Weights, inputs: Mapping[str, object] | None
) -> dict[str, Tensor]:
    """By expression. A call that wants one that is not here derives it from the weights, as if not frozen."""
    if inputs is None:
        stages = [_symbolic_stage(runtime)]
    else:
        steps = runtime.call(weights, runtime.arguments(inputs), None)[1]
        stages = [step.stage for step in steps if isinstance(step.stage, DeviceStage)]
    frozen: dict[str, Tensor] = {}
    for stage in stages:
        variant = stage.variant(target_of(weights.arrays.values()))
        ready = weights.prepared(variant)
        derived = (p for p in variant.prepared if not isinstance(p.value.op, core.Weight))
        frozen |= {p.key: ready[p.key] for p in derived if p.key in ready}
    return frozen


def _symbolic_stage(runtime: Runtime) -> DeviceStage:
    """Everything that the expansion at load could build."""
    symbolic = runtime.program.expand_symbolic()
    graph = runtime.program.graph
    stuck = [node for node in graph.nodes if not all(name in symbolic.items for name in node.outputs if name)]
    names = [*(y.name for y in graph.outputs), *(name for node in stuck for name in node.inputs)]
    ends = [x for name in names for x in core.tensors_in(symbolic.items.get(name))] + [
        x for _, x in symbolic.reads
    ]
    nodes = core.ancestors(ends)
    inputs = tuple(node.outputs[0] for node in nodes if isinstance(node.op, core.Parameter))
    whole, options = core.Graph(inputs, tuple(ends)), runtime.program.options
    return DeviceStage(with_sample_sizes(normalized(whole)) if options.optimize else whole, options)
