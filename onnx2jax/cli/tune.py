"""Time the forms of a model's convolutions and products on this CPU, and keep the times for --tune.

examples:
  onnx2jax tune model.onnx --dim batch=1 --dim height=224 --dim width=224
  onnx2jax bench model.onnx --tune

The times hold for these sizes, this processor and this version of JAX. Run nothing else meanwhile.
"""

import argparse

from onnx2jax.cli import arguments, console
from onnx2jax.cli.console import Report
from onnx2jax.core import InputError
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.tuner import Tuner, cache_folder, fastest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_inputs(parser)


def execute(args: argparse.Namespace) -> Report:
    if arguments.find_device(args.device).platform != "cpu" or not args.optimize:
        raise InputError(
            "only the rewrites for a CPU have forms to tune: use --device cpu, without --no-optimize"
        )
    model = arguments.load_model(argparse.Namespace(**vars(args) | {"tune": True, "kernels": False}))
    inputs, tuner = arguments.inputs_of(model, args), model._program.options.tuner
    assert isinstance(tuner, Tuner)
    with console.progress("timing"), arguments.doubting_inputs(args):
        model.run(inputs)
    rows, data = [["operands", "by estimate", "", "by timing", ""]], []
    for choice, seconds in tuner.met.values():
        operands = f"{type(choice.op).__name__} {list(choice.x.shape)} {list(choice.weight.shape)}"
        default, tuned = choice.cheapest, fastest(choice, seconds)
        data.append({"operands": operands, "estimated": default, "chosen": tuned, "seconds": seconds})
        if tuned != default:
            rows.append([operands, default, duration(seconds[default]), tuned, duration(seconds[tuned])])
    summary = f"timing changed {len(rows) - 1} of {len(data)} choices. The times are in {cache_folder()}"
    lines = [*table(rows, left=2), ""] if rows[1:] else []
    return Report({"choices": data, "cache": str(cache_folder())}, [*lines, summary])
