"""Time a model, beside ONNX Runtime if that is installed.

examples:
  onnx2jax bench model.onnx --dim batch=8
  onnx2jax bench model.onnx -i inputs.npz --device gpu --json

Both engines take NumPy inputs and use every core, in alternating rounds.
"""

import argparse
import time
from collections.abc import Mapping
from functools import partial

import jax

from onnx2jax.cli import arguments, console, reference, timing
from onnx2jax.cli.console import Report, duration
from onnx2jax.cli.reference import Engine
from onnx2jax.cli.timing import Schedule


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=_rounds, default=Schedule.rounds, help="how many (default: %(default)s)")
    add("--seconds", type=arguments.amount, default=Schedule.seconds, help="per round (default: %(default)s)")
    arguments.add_inputs(parser)


def _rounds(text: str) -> int:
    if arguments.count(text) == 0:
        raise argparse.ArgumentTypeError("there must be at least one")
    return int(text)


def execute(args: argparse.Namespace) -> Report:
    device, start = arguments.find_device(args.device), time.perf_counter()
    model = arguments.load_model(args)
    load = time.perf_counter() - start
    inputs = arguments.inputs_of(model, args)
    contenders = {"onnx2jax": timing.awaited(model.run, inputs)}
    with console.progress("compiling"), arguments.doubting_inputs(args):
        first = timing.time_once(contenders["onnx2jax"])
    if peer := _peer(args, inputs, device):
        error = reference.difference(model.run(inputs), peer.run(inputs))
        contenders["peer"] = partial(peer.call, inputs)
    with console.progress("timing"):
        times = timing.race(contenders, Schedule(args.rounds, args.seconds))
    ours = times["onnx2jax"]
    seconds = {"load": load, "compile": max(first - ours.seconds, 0), "latency": ours.seconds}
    rows = [[name, duration(value)] for name, value in seconds.items()]
    data: dict[str, object] = {"machine": timing.machine(device), "seconds": seconds, "onnxruntime": None}
    if peer:
        theirs, ratio = times["peer"].seconds, ours.over(times["peer"])
        rows += [
            [peer.name, duration(theirs)],
            ["time ratio", f"{ratio:.2f}"],
            ["difference", f"{error:.1e}"],
        ]
        data["onnxruntime"] = {"name": peer.name, "latency": theirs, "time_ratio": ratio, "difference": error}
    return Report(data, [*console.table(rows), console.pairs(timing.machine(device))])


def _peer(args: argparse.Namespace, inputs: Mapping[str, object], device: jax.Device) -> Engine | None:
    """ONNX Runtime, if it can run this."""
    if not reference.has_onnxruntime():
        console.note("for a comparison, pip install onnxruntime")
        return None
    try:
        engine = reference.onnxruntime(args.model, args.tensor, platform=device.platform)
        engine.run(inputs)
    except reference.EngineError as error:
        console.note(console.one_line(error))
        return None
    return engine
