"""Compare a model's outputs with ONNX Runtime's.

examples:
  onnx2jax check model.onnx
  onnx2jax check model.onnx -i inputs.npz --tolerance 1e-3

If ONNX Runtime is missing or cannot load the model, onnx's reference evaluator is used.
On a mismatch the first node that differs is named, and the exit status is 1.
"""

import argparse
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from onnx2jax.cli import arguments, console
from onnx2jax.cli.console import Report
from onnx2jax.cli.reference import TOLERANCE, difference, reference_engine
from onnx2jax.core import Error
from onnx2jax.core.text import table
from onnx2jax.reader import Declared, OnnxNode, pruned, read_model
from onnx2jax.reader.files import parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance",
        type=arguments.amount,
        default=TOLERANCE,
        help="for floats, relative to a tensor's largest magnitude (default: %(default)s)",
    )
    arguments.add_inputs(parser)


def execute(args: argparse.Namespace) -> Report:
    model = arguments.load_model(args)
    inputs = arguments.inputs_of(model, args)
    with console.progress("running both engines"), arguments.doubting_inputs(args):
        got, engine = model.run(inputs), reference_engine(args.model, args.tensor)
        errors = _differences(got, engine.run(inputs))
    wrong = [name for name, error in errors.items() if error > args.tolerance]
    rows = [[name, "DIFFERS" if name in wrong else "matches", _worded(x)] for name, x in errors.items()]
    verdict = f"{len(errors) - len(wrong)} of {len(errors)} outputs match {engine.name} to {args.tolerance:g}"
    first, finding = _search(args, inputs, wrong) if wrong else (None, "")
    lines = [*table(rows, left=3), verdict, *([finding] if wrong else [])]
    data = {
        "matches": not wrong,
        "reference": engine.name,
        "tolerance": args.tolerance,
        "outputs": [{"name": name, "matches": name not in wrong, "error": x} for name, x in errors.items()],
        "first_difference": first,
    }
    return Report(data, lines, succeeded=not wrong)


def _differences(got: Mapping[str, object], want: Mapping[str, object]) -> dict[str, float]:
    return {name: difference(value, want[name]) for name, value in got.items()}


def _worded(error: float) -> str:
    return f"error {error:.1e}" if math.isfinite(error) else "another shape, integer, string, NaN or infinity"


def _search(
    args: argparse.Namespace, inputs: Mapping[str, object], wrong: Sequence[str]
) -> tuple[dict[str, object] | None, str]:
    """Finds the first node that differs, and returns it as JSON data and as a sentence."""
    try:
        found = _first_difference(args, inputs, wrong)
    except Error as failure:
        return None, f"the inner tensors cannot be compared: {console.one_line(failure)}"
    if found is None:
        return None, "no node differs when each result is kept, so suspect a rewrite: try --no-optimize"
    node, tensor, error = found
    data = {"node": node.name, "operator": node.operator, "tensor": tensor, "error": error}
    return data, f'the first to differ is {node}, in "{tensor}": {_worded(error)}'


def _first_difference(
    args: argparse.Namespace, inputs: Mapping[str, object], wrong: Sequence[str]
) -> tuple[OnnxNode, str, float] | None:
    """The first node whose output differs, with that output's name and its error.

    It runs both engines again, with every tensor that leads to the `wrong` ones as an output.
    """
    graph = pruned(replace(read_model(args.model)[0].graph, outputs=tuple(map(Declared, wrong))))
    outside_functions = {name for node in parse(args.model)[0].graph.node for name in node.output if name}
    makers = {name: node for node in graph.nodes for name in node.outputs if name in outside_functions}
    if not makers:
        return None
    model = arguments.load_model(args, list(makers))
    with console.progress(f"comparing {len(makers):,} tensors"):
        errors = _differences(model.run(inputs), reference_engine(args.model, list(makers)).run(inputs))
    return next(((node, y, errors[y]) for y, node in makers.items() if errors[y] > args.tolerance), None)
