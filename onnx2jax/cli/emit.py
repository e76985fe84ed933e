"""A model's program as text, at each stage of the compiler."""

from collections.abc import Callable, Mapping

from onnx2jax.cli import samples, tracing
from onnx2jax.model import Model
from onnx2jax.runtime.stage import DeviceStage, target_of


def _core(model: Model, sizes: Mapping[str, int]) -> str:
    """Makes a real call, since where a shape depends on data the graph does too."""
    runtime, target = model._runtime, target_of(())
    _, steps = runtime.call(model._weights, runtime.arguments(samples.generate(model.inputs, sizes)), None)
    sections = []
    for i, stage in enumerate((step.stage for step in steps), start=1):
        on_device = isinstance(stage, DeviceStage)
        graph = stage.variant(target).graph if isinstance(stage, DeviceStage) else stage.graph
        sections.append(
            f"# stage {i} of {len(steps)}, on the {target if on_device else 'host'}\n{graph.listing()}"
        )
    return "\n\n".join(sections)


EMITTERS: dict[str, Callable[[Model, Mapping[str, int]], str]] = {
    "core": _core,
    "jaxpr": lambda model, sizes: str(tracing.trace(model, sizes).jaxpr),
    "stablehlo": lambda model, sizes: tracing.trace(model, sizes).lower().as_text(),
}
