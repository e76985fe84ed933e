"""Whole models, checked against ONNX Runtime and timed beside it.

python -m benchmarks --json=results.json --chart=results.png       the whole zoo
python -m benchmarks unet resnet50 --measures=latency --rounds=1    a quick look
python -m benchmarks my.onnx --dim=batch=4 --device=gpu             your own model
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from absl import flags

import onnx2jax
from benchmarks import harness, results, zoo
from benchmarks.harness import Setting
from benchmarks.measures import MEASURES, NotApplicable, Subject, accuracy
from benchmarks.results import Result
from onnx2jax.cli import arguments, console
from onnx2jax.cli.console import Report
from onnx2jax.cli.reference import TOLERANCE
from onnx2jax.measuring import timing

_MEASURES = flags.DEFINE_list("measures", list(MEASURES), "Startup is time to first result and peak memory.")
_BATCH_FACTOR = flags.DEFINE_integer(
    "batch_factor", 8, "How much larger throughput's batch is.", lower_bound=1
)
_CHART = flags.DEFINE_string("chart", None, "A .png, .svg or .pdf file for a chart.")
_INPUT = flags.DEFINE_multi_string("input", [], "Inputs of your own model, as for `onnx2jax run`")
_DIM = flags.DEFINE_multi_string("dim", [], "NAME=SIZE, for the generated inputs of your own model")
_TOLERANCE = flags.DEFINE_float("tolerance", TOLERANCE, "For your own model, relative to the largest output.")


def suite(names: Sequence[str], setting: Setting) -> Report:
    harness.chosen([name for name in names if not Path(name).is_file()], zoo.MODELS)
    names, measures = names or list(zoo.MODELS), harness.chosen(_MEASURES.value, MEASURES)
    if _CHART.value:
        from benchmarks import chart  # before the long part, in case matplotlib is missing
    found = [
        _measure(name, measures, setting, f"[{i}/{len(names)}]") for i, name in enumerate(names, start=1)
    ]
    if _CHART.value:
        chart.draw(found, console.pairs(timing.machine(setting.device)), Path(_CHART.value))
    data = {"summary": results.summary(found), "models": [vars(result) for result in found]}
    data["table"] = results.overview(found)
    return Report(data, results.lines(found), succeeded=not any(result.failed for result in found))


def _measure(name: str, measures: Sequence[str], setting: Setting, position: str) -> Result:
    """Checks one model's accuracy, and takes the other measures only if it is right."""
    result = Result(name)
    with _recording(result, "accuracy"):
        case = zoo.fetch(name, setting.zoo) if name in zoo.MODELS else _own_case(Path(name))
        subject = Subject(case, setting, _BATCH_FACTOR.value)
        with console.progress(f"{position} {name}: accuracy"):
            result.figures["accuracy"] = accuracy(subject)
    for measure in () if result.failed else measures:
        with _recording(result, measure), console.progress(f"{position} {name}: {measure}"):
            result.figures[measure] = MEASURES[measure](subject)
    return result


@contextmanager
def _recording(result: Result, measure: str) -> Iterator[None]:
    """Records a measure's failure, or why it does not apply, in `result`, so that the run goes on."""
    try:
        yield
    except NotApplicable as reason:
        result.skipped[measure] = console.one_line(reason)
    except Exception as error:
        result.failed[measure] = f"{type(error).__name__}: {console.one_line(error)}"


def _own_case(path: Path) -> zoo.Case:
    inputs = arguments.gather_inputs(onnx2jax.load(path), _INPUT.value, _DIM.value)
    arrays = {name: x for name, x in inputs.items() if isinstance(x, np.ndarray) and x.dtype.kind != "O"}
    if others := inputs.keys() - arrays.keys():
        raise onnx2jax.Error(f'input "{min(others)}" is not a tensor of numbers: use `onnx2jax bench`')
    return zoo.Case(str(path), path, (arrays,), _TOLERANCE.value)


if __name__ == "__main__":
    harness.start(suite)
