"""Show where a call's time goes, by layer and by node.

examples:
  onnx2jax profile model.onnx --dim batch=8
  onnx2jax profile model.onnx -i inputs.npz --grad --json
"""

import argparse

from onnx2jax.cli import arguments, console
from onnx2jax.cli.console import Report
from onnx2jax.views.profile import profile


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--grad", action="store_true", help="profile forward plus backward")
    arguments.add_inputs(parser)


def execute(args: argparse.Namespace) -> Report:
    model = arguments.load_model(args)
    inputs = arguments.inputs_of(model, args)
    with console.progress("profiling"), arguments.doubting_inputs(args):
        found = profile(model, inputs, grad=args.grad)
    return Report(found.as_dict(), repr(found).split("\n"))
