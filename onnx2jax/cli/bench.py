"""Time a model, beside ONNX Runtime if that is installed.

examples:
  onnx2jax bench model.onnx --dim batch=8
  onnx2jax bench model.onnx --dim seq=16:512
  onnx2jax bench model.onnx --dim height=64:256:32 --dim width=64:256:32 --sizes 24
  onnx2jax bench model.onnx -i inputs.npz --device gpu --json
  onnx2jax bench model.onnx --grad --dtype bfloat16
  onnx2jax bench model.onnx --no-kernels --xla-flags= --xla-flags=--xla_cpu_multi_thread_eigen=false

Both engines take NumPy inputs and use every core, in alternating rounds.
With --dim NAME=LOW:HIGH[:STEP] each call has new sizes instead, and compiling is timed apart.
"""

import argparse
import statistics
import time
from collections.abc import Mapping, Sequence
from functools import partial

import jax

from onnx2jax.cli import arguments, console, reference, samples, sweep, xla_flags
from onnx2jax.cli.console import Report
from onnx2jax.cli.reference import Engine
from onnx2jax.core import InputError
from onnx2jax.core.text import duration, table
from onnx2jax.measuring import timing
from onnx2jax.measuring.timing import Schedule
from onnx2jax.model import Model
from onnx2jax.views.stages import gradient_stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--rounds", type=_positive, default=Schedule.rounds, help="how many (default: %(default)s)")
    add("--seconds", type=arguments.amount, default=Schedule.seconds, help="per round (default: %(default)s)")
    add("--sizes", type=_positive, default=16, help="how many a sweep tries (default: %(default)s)")
    add("--grad", action="store_true", help="time forward plus backward, without ONNX Runtime")
    add(
        "--xla-flags",
        metavar="FLAGS",
        action="append",
        help="compare sets of flags, each in fresh processes; repeatable",
    )
    add("--alone", action="store_true", help=argparse.SUPPRESS)  # one round of such a comparison
    arguments.add_inputs(parser)


def _positive(text: str) -> int:
    if arguments.count(text) == 0:
        raise argparse.ArgumentTypeError("there must be at least one")
    return int(text)


def execute(args: argparse.Namespace) -> Report:
    if args.alone:
        args.rounds = 1
    elif args.xla_flags:
        return xla_flags.compare(args)
    if args.grad and arguments.ranges(args.dim):
        raise InputError("--grad takes one size for each --dim, and no range")
    device, start = arguments.find_device(args.device), time.perf_counter()
    ranges, model = arguments.ranges(args.dim), arguments.load_model(args)
    load = time.perf_counter() - start
    return _sweep(args, model, ranges, device, load) if ranges else _race(args, model, device, load)


def _race(args: argparse.Namespace, model: Model, device: jax.Device, load: float) -> Report:
    inputs = arguments.inputs_of(model, args)
    with console.progress("compiling"), arguments.doubting_inputs(args):
        start = time.perf_counter()
        call = gradient_stage(model, inputs).call if args.grad else timing.awaited(model.run, inputs)
        call()
        contenders, first = {"onnx2jax": call}, time.perf_counter() - start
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
        more, data["onnxruntime"] = _comparison(peer, times["peer"].seconds, ours.over(times["peer"]), error)
        rows += more
    return Report(data, [*table(rows), console.pairs(timing.machine(device))])


def _sweep(
    args: argparse.Namespace, model: Model, ranges: Mapping[str, range], device: jax.Device, load: float
) -> Report:
    points = sweep.draw(ranges, args.sizes, args.seed)
    stream = _stream(args, model, points)
    peer, theirs = _peer(args, stream[0], device), []
    try:
        if peer:
            with console.progress(f"timing {peer.name}"):
                theirs = sweep.time_peer(peer, stream)
    except reference.EngineError as error:
        console.note(console.one_line(error))
    visits, errors = [], []
    for i, (point, inputs) in enumerate(zip(points, stream, strict=True)):
        place = console.pairs(point)
        advice = f"That is at {place}: choose sizes that suit the model with --dim NAME=LOW:HIGH:STEP"
        with console.progress(f"[{i + 1}/{len(points)}] {place}"), arguments.advising(advice):
            visit, outputs = sweep.visit(model, inputs)
        visits.append(visit)
        errors += [reference.difference(outputs, theirs[i][1])] if theirs else []

    latency = statistics.fmean(x.steady for x in visits)
    seconds = {"load": load, "compile": sum(x.compile for x in visits), "latency": latency}
    calls: list[dict[str, object]] = [
        {"sizes": point, "compiled": x.compiled, "compile": x.compile, "latency": x.steady}
        for point, x in zip(points, visits, strict=True)
    ]
    grid = [[*ranges, "compile", "latency"]] + [
        [*map(str, point.values()), duration(x.compile) if x.compiled else "-", duration(x.steady)]
        for point, x in zip(points, visits, strict=True)
    ]
    rows = [
        ["load", duration(load)],
        ["sizes that compiled", f"{sum(x.compiled for x in visits)} of {len(visits)}"],
        ["compile, in all", duration(seconds["compile"])],
        ["mean latency", duration(latency)],
    ]
    data = {"machine": timing.machine(device), "seconds": seconds, "onnxruntime": None, "sweep": calls}
    if peer and theirs:
        grid[0] += [peer.name, "time ratio"]
        for row, call, visit, (other, _) in zip(grid[1:], calls, visits, theirs, strict=True):
            row += [duration(other), f"{visit.steady / other:.2f}"]
            call["onnxruntime"] = other
        mean = statistics.fmean(other for other, _ in theirs)
        more, data["onnxruntime"] = _comparison(peer, mean, latency / mean, max(errors))
        rows += more
    lines = [*table(grid, left=0), "", *table(rows), console.pairs(timing.machine(device))]
    return Report(data, lines)


def _stream(
    args: argparse.Namespace, model: Model, points: Sequence[Mapping[str, int]]
) -> list[sweep.Inputs]:
    """The inputs at each point of a sweep."""
    given = arguments.given_inputs(model.inputs, args.input)
    missing = [spec for spec in model.inputs if spec.name not in given]
    sizes = [
        arguments.sizes_for(model._program, [*args.dim, *(f"{name}={n}" for name, n in point.items())], given)
        for point in points
    ]
    arguments.note_generated(
        missing, {name: n for name, n in sizes[0].items() if all(x[name] == n for x in sizes)}
    )
    return [given | samples.generate(missing, x, args.seed) for x in sizes]


def _comparison(
    peer: Engine, seconds: float, ratio: float, error: float
) -> tuple[list[list[str]], dict[str, object]]:
    """The other engine's latency, the time ratio and the difference, as table rows and as JSON data."""
    rows = [[peer.name, duration(seconds)], ["time ratio", f"{ratio:.2f}"], ["difference", f"{error:.1e}"]]
    return rows, {"name": peer.name, "latency": seconds, "time_ratio": ratio, "difference": error}


def _peer(args: argparse.Namespace, inputs: Mapping[str, object], device: jax.Device) -> Engine | None:
    """A session of ONNX Runtime, or None if it is not installed or cannot run these inputs."""
    if args.grad or args.alone:
        return None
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
