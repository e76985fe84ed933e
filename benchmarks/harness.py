"""The flags that all benchmarks share, and what happens around each."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
from absl import app, flags, logging

import onnx2jax
from benchmarks import page
from benchmarks.zoo import DEFAULT_FOLDER, Case
from onnx2jax.cli import console, reference
from onnx2jax.cli.arguments import find_device
from onnx2jax.cli.console import Report
from onnx2jax.measuring import timing
from onnx2jax.measuring.timing import Schedule

_DEVICE = flags.DEFINE_string("device", None, "cpu, gpu or tpu, with :N for one of several. JAX's default.")
_PRECISION = flags.DEFINE_enum("precision", "highest", ["highest", "high", "default"], "Of float32 products.")
_ROUNDS = flags.DEFINE_integer("rounds", Schedule.rounds, "Alternating rounds.", lower_bound=1)
_SECONDS = flags.DEFINE_float("seconds", Schedule.seconds, "For each contender in a round.", lower_bound=0)
_ZOO = flags.DEFINE_string("zoo", DEFAULT_FOLDER, "Where built models are kept.")
_JSON = flags.DEFINE_string("json", None, "A file for the results.")
_PAGE = flags.DEFINE_string("page", None, "A Markdown page, in which to replace this benchmark's table.")


@dataclass(frozen=True)
class Setting:
    device: jax.Device
    precision: str
    schedule: Schedule
    zoo: Path

    def load(self, case: Case, optimize: bool = True) -> onnx2jax.Model:
        return onnx2jax.load(case.path, precision=self.precision, optimize=optimize)

    def onnxruntime(self, path: Path) -> reference.Engine:
        return reference.onnxruntime(path, platform=self.device.platform)


def verified(got: object, want: object, tolerance: float = reference.TOLERANCE) -> float:
    """The difference between two results. Above the tolerance it raises, so nothing wrong is timed."""
    error = reference.difference(got, want)
    if error > tolerance:
        raise onnx2jax.Error(f"a wrong result: it is off by {error:.1e}, and the tolerance is {tolerance:g}")
    return error


def chosen(names: Sequence[str], known: Mapping[str, object]) -> list[str]:
    """The names on the command line, or all `known` ones if there are none. An unknown one is an error."""
    if unknown := [name for name in names if name not in known]:
        raise app.UsageError(f'there is no "{unknown[0]}". There are: {", ".join(known)}', exitcode=2)
    return list(names or known)


def start(benchmark: Callable[[Sequence[str], Setting], Report]) -> None:
    """Runs `benchmark` on the command line's positional arguments, and exits."""

    def main(argv: Sequence[str]) -> int:
        try:
            device, schedule = find_device(_DEVICE.value), Schedule(_ROUNDS.value, _SECONDS.value)
            setting = Setting(device, _PRECISION.value, schedule, Path(_ZOO.value).expanduser())
            with jax.default_device(device):
                report = benchmark(argv[1:], setting)
            machine = timing.machine(device) | {"precision": setting.precision}
            console.show([*report.lines, "", console.pairs(machine)])
            if _JSON.value:
                data = {"machine": machine, "schedule": vars(schedule), **report.data}
                Path(_JSON.value).parent.mkdir(parents=True, exist_ok=True)
                Path(_JSON.value).write_text(f"{console.to_json(data)}\n")
            if _PAGE.value and report.succeeded:
                if "table" not in report.data:
                    raise onnx2jax.Error("this benchmark has no table for a page")
                parts = {
                    benchmark.__name__: page.markdown(report.data["table"]),
                    "machine": f"`{console.pairs(machine)}`",
                }
                page.write(Path(_PAGE.value), parts)
        except (onnx2jax.Error, OSError) as error:
            console.note(f"error: {console.one_line(error)}")
            return 1
        return 0 if report.succeeded else 1

    for flag in (_DEVICE, _PRECISION, _ROUNDS, _SECONDS, _ZOO, _JSON, _PAGE):  # so that --help lists them
        flags.FLAGS.register_key_flag_for_module(sys.argv[0], flags.FLAGS[flag.name])
    logging.set_verbosity(logging.WARNING)
    app.run(main)
