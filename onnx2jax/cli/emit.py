"""A model's program as text, at each stage of the compiler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from onnx2jax import numerics
from onnx2jax.cli import samples, tracing
from onnx2jax.core import Graph
from onnx2jax.core.text import plain
from onnx2jax.model import Model
from onnx2jax.rewrite.phases import plain_form
from onnx2jax.rewrite.rules import Note
from onnx2jax.runtime.exact import exact_run
from onnx2jax.runtime.executable import Executable, target_of
from onnx2jax.views.picture import picture
from onnx2jax.views.stages import forward_stages

_MAX_NAMES = 3


def _steps(model: Model, sizes: Mapping[str, int], show_rewrites: bool) -> str:
    """The core graph, or the report of rewrites, for each stage of a call at these sizes.

    It makes a real call, since where a shape depends on data the graph does too.
    """
    options, target, sections = model._program.options, target_of(()), []
    steps = exact_run(model._program, model._weights, samples.generate(model.inputs, sizes)).steps
    for i, step in enumerate(steps, start=1):
        notes: dict[str, list[Note]] = {}
        graph: Graph = step.graph
        if not step.on_host:
            executable = Executable(graph, options)
            graph = options.rewritten(executable.graph, executable.with_kernels(target), notes)
        text = _report(notes) if show_rewrites else numerics.without_surrogates(graph).listing()
        sections.append(
            f"# stage {i} of {len(steps)}, on the {'host' if step.on_host else target.platform}\n{text}"
        )
    return "\n\n".join(sections)


def _report(notes: Mapping[str, Sequence[Note]]) -> str:
    """A line for each thing that a rewrite did or declined, with a count and the first few ONNX nodes."""
    considered = {note.subject for phase in notes.values() for note in phase if note.declined}
    lines = []
    for phase, happened in notes.items():
        origins: dict[str, list[str]] = {}
        for note in happened:
            if note.rewrite == plain_form.__name__:
                why = (
                    "see what was declined above"
                    if note.subject in considered
                    else "this target has no other"
                )
                what = f"{note.subject} keeps its plain form: {why}"
            elif note.declined:
                what = f"{note.rewrite} declined {note.subject}: {note.declined}"
            else:
                what = f"{note.rewrite} fired on {note.subject}"
            origins.setdefault(what, []).append(plain(note.origin))
        lines += [f"phase {phase}"] * bool(origins)
        for what, names in origins.items():
            named = [name for name in dict.fromkeys(names) if name]
            listed = ", ".join(named[:_MAX_NAMES] + ["..."] * (len(named) > _MAX_NAMES))
            lines.append(f"  {len(names):4} x {what}{f'  # {listed}' if listed else ''}")
    return "\n".join(lines) or "no rewrite applies"


def _hlo(model: Model, sizes: Mapping[str, int]) -> str:
    """What XLA has made of each stage of a direct call."""
    stages, _ = forward_stages(model, samples.generate(model.inputs, sizes))
    return "\n".join(x.compiled.as_text() or "" for x in stages)


def _svg(model: Model, sizes: Mapping[str, int]) -> str:
    """The picture, in ASCII, so that it can be written to a file in any encoding."""
    program = model._program
    shapes = {
        x.name: tuple(n if isinstance(n, int) else sizes.get(str(n), str(n)) for n in x.shape)
        for x in model.inputs
        if x.shape and x.kind == "tensor"
    }
    svg = picture(program.with_options(replace(program.options, input_shapes=shapes)))
    return svg.encode("ascii", "xmlcharrefreplace").decode()


EMITTERS: dict[str, Callable[[Model, Mapping[str, int]], str]] = {
    "rewrites": partial(_steps, show_rewrites=True),
    "core": partial(_steps, show_rewrites=False),
    "jaxpr": lambda model, sizes: str(tracing.trace(model, sizes).jaxpr),
    "stablehlo": lambda model, sizes: tracing.trace(model, sizes).lower().as_text(),
    "hlo": _hlo,
    "svg": _svg,
}
