"""Show a model's signature, size, operators and modules, and whether it can be jitted and padded.

examples:
  onnx2jax inspect model.onnx
  onnx2jax inspect model.onnx --dim height=224 --dim width=224
  onnx2jax inspect model.onnx --module encoder.layer.3
  onnx2jax inspect model.onnx --shapes
  onnx2jax inspect model.onnx --emit core --no-optimize
  onnx2jax inspect model.onnx --emit svg

It also describes a model that has unsupported operators.
"""

import argparse
import math
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx2jax.cli import arguments, console, padding, samples, tracing
from onnx2jax.cli.console import Report
from onnx2jax.cli.emit import EMITTERS
from onnx2jax.core import DynamicShapeError, Error, UnsupportedError
from onnx2jax.core.dtypes import dtype_name
from onnx2jax.expand.nodes import check_supported, operator_of
from onnx2jax.load_arguments import checked_outputs
from onnx2jax.reader import Declared, read_model
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.specs import TensorSpec
from onnx2jax.surgery.summary import Summary, summarize
from onnx2jax.views.flops import count_flops

_LABEL_WIDTH = 13
_TEXT_WIDTH = 85


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--module", metavar="NAME", help="show only this module, with every tensor inside it")
    add("--shapes", action="store_true", help="also list every tensor, with its symbolic shape")
    add(
        "--emit",
        choices=EMITTERS,
        help="print the program at one stage of the compiler, or a picture, instead",
    )


def execute(args: argparse.Namespace) -> Report:
    if args.emit:
        return _emitted(args)
    with console.progress(f"reading {args.model}"):
        options = Options(outputs=checked_outputs(args.tensor))
        program = Program.create(*read_model(args.model), options, None, runnable=False)
        sizes = arguments.sizes_for(program, args.dim, {})
    if args.module is not None:
        return _modules(summarize(program)[args.module])
    parts = [_signature(program), _weights(program), _flops(program, sizes), _operators(program)]
    parts += [_jit(args, sizes), _padding(program, sizes), *([_shapes(program)] if args.shapes else [])]
    tree = _modules(summarize(program))
    parts.append(Report(tree.data, ["", *tree.lines] if len(tree.lines) > 1 else []))
    data = {key: value for part in parts for key, value in part.data.items()}
    return Report(data, [line for part in parts for line in part.lines])


def _emitted(args: argparse.Namespace) -> Report:
    model = arguments.load_model(args)
    sizes = arguments.sizes_for(model._program, args.dim, {})
    if args.emit == "svg":  # it shows the other sizes as symbols
        sizes = {name: sizes[name] for name in arguments.assignments(args.dim)}
    at = f" with {console.pairs(sizes)}" if sizes else ""
    with console.progress(f"tracing{at}"), arguments.advising("Choose other sizes with --dim"):
        text = EMITTERS[args.emit](model, sizes)
    return Report({"sizes": sizes, args.emit: text}, text.rstrip().split("\n"))


def _section(label: str, lines: Sequence[str]) -> list[str]:
    return [f"{'' if i else label:{_LABEL_WIDTH}}{line}" for i, line in enumerate(lines)]


def _paragraph(label: str, text: str) -> list[str]:
    return _section(label, textwrap.wrap(text, _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False))


def _spec_data(spec: TensorSpec) -> dict[str, object]:
    shape = None if spec.shape is None else [n if isinstance(n, int) else str(n) for n in spec.shape]
    dtype = None if spec.dtype is None else dtype_name(spec.dtype)
    return {"name": spec.name, "kind": spec.kind, "dtype": dtype, "shape": shape}


def _listed(label: str, specs: Sequence[TensorSpec]) -> Report:
    return Report({label: [_spec_data(x) for x in specs]}, _section(label, [str(x) for x in specs]))


def _signature(program: Program) -> Report:
    inputs, outputs = map(_listed, ("inputs", "outputs"), program.signature)
    data = {**inputs.data, **outputs.data, "metadata": program.model.metadata}
    return Report(data, [*inputs.lines, *outputs.lines])


def _shapes(program: Program) -> Report:
    symbolic, graph = program.expand_symbolic(), program.graph
    declared = {y.name: y for y in graph.outputs}
    weights = [name for name in program.model.main_weights if name in graph.last_use]
    names = [*weights, *(name for node in graph.nodes for name in node.outputs if name)]
    return _listed(
        "tensors", [*symbolic.inputs, *(symbolic.spec(declared.get(x, Declared(x))) for x in names)]
    )


def _modules(summary: Summary) -> Report:
    modules = [{"name": name, **_module_data(module)} for name, module in summary.modules.items()]
    weights = [_spec_data(x) for x in summary.weights.values()]
    layers = [x._asdict() | {"output": _spec_data(x.output)} for x in summary.layers]
    return Report({"modules": modules, "weights": weights, "layers": layers}, summary.lines())


def _module_data(module: Summary) -> dict[str, object]:
    return {"output": module.output and _spec_data(module.output), "weights": list(module.weights)}


def _weights(program: Program) -> Report:
    data: dict[str, object] = {}
    lines: list[str] = []
    for label, names in (("parameters", program.roles.params), ("buffers", program.roles.buffers)):
        arrays = [program.types[name] for name in names]
        counts = [math.prod(map(int, x.shape)) for x in arrays]
        size = sum(count * x.dtype.itemsize for count, x in zip(counts, arrays, strict=True))
        data[label] = {"tensors": len(names), "elements": sum(counts), "bytes": size}
        if names or not lines:
            lines += _section(label, [f"{sum(counts):,} ({size / 1e6:,.1f} MB)"])
    return Report(data, lines)


def _flops(program: Program, sizes: Mapping[str, int]) -> Report:
    specs = [x for x in program.signature[0] if x.kind == "tensor" and x.shape and x.dtype is not None]
    shapes = {x.name: samples.shape_at(x, sizes) for x in specs}
    at = f" at {console.pairs(sizes)}" if sizes else ""
    try:
        flops = count_flops(program.with_options(replace(program.options, input_shapes=shapes)))
    except Error as error:
        text = f"unknown: the model does not run{at}; choose other sizes with --dim. {error}"
        return Report({"sizes": sizes, "flops": None}, _paragraph("FLOPs", text))
    text = f"{flops.count:,} in products and convolutions{at}"
    text += "" if flops.is_complete else ", besides work that only a call can count"
    return Report({"sizes": sizes, "flops": vars(flops)}, _paragraph("FLOPs", text))


def _operators(program: Program) -> Report:
    nodes = program.graph.all_nodes()
    used = dict(Counter(node.operator for node in nodes).most_common())
    missing = dict(Counter(node.operator for node in nodes if not operator_of(node, {})).most_common())
    lines = _paragraph("operators", f"{len(nodes):,} nodes: {console.pairs(used)}")
    lines += _paragraph("unsupported", console.pairs(missing) or "none")
    return Report({"nodes": len(nodes), "operators": used, "unsupported": missing}, lines)


def _jit(args: argparse.Namespace, sizes: Mapping[str, int]) -> Report:
    """Reports whether the model can be jitted. Only a trace shows which values it must read."""
    answer, reason = None, None
    try:
        model = arguments.load_model(args)
        with console.progress("tracing"):
            tracing.trace(model, sizes)
        answer = True
    except (DynamicShapeError, UnsupportedError) as error:
        answer, reason = False, console.one_line(error)
    except Error as error:
        reason = console.one_line(error)
    verdict = f"{'unknown' if answer is None else 'no'}{' at these sizes' if sizes else ''}"
    text = "yes" if answer else f"{verdict}: {reason}"
    return Report({"jit": {"possible": answer, "reason": reason}}, _paragraph("jit", text))


def _padding(program: Program, sizes: Mapping[str, int]) -> Report:
    """Reports whether the model can be padded on all its free axes at once, and which bounds it needs."""
    unbounded, reason = [], None
    try:
        check_supported(program.graph, {})
        unbounded = padding.unbounded_sizes(program, sizes)
    except Error as error:
        reason = console.one_line(error)
    needs = f"; model.padded needs bounds for {', '.join(unbounded)}" if unbounded else ""
    data = {"possible": reason is None, "reason": reason, "needs_bounds": unbounded}
    return Report(
        {"padding": data}, _paragraph("padding", f"yes{needs}" if reason is None else f"no: {reason}")
    )
