"""Direct calls on inputs whose sizes never repeat, checked against ONNX Runtime and timed beside it.

python -m benchmarks.sizes                     all streams
python -m benchmarks.sizes unet --calls=8      a quick look

The first half of a stream is the warm-up, whose cost is counted in first calls. The second half is compared
with ONNX Runtime, both without its compilations and with them. Last, a padded program that is full is
compared with the exact one, which shows what the padding's own work costs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from absl import flags
from numpy.random import Generator

import onnx2jax
from benchmarks import harness, zoo
from benchmarks.harness import Setting, verified
from benchmarks.zoo.feeds import Feeds, normal, tokens
from onnx2jax.cli import sweep
from onnx2jax.cli.console import Report, progress
from onnx2jax.cli.reference import reference_engine
from onnx2jax.core.text import duration, table
from onnx2jax.measuring import timing

_CALLS = flags.DEFINE_integer("calls", 48, "How many sizes a stream has, at most.", lower_bound=2)


@dataclass(frozen=True)
class Stream:
    sizes: range
    inputs: Callable[[Generator, int], Feeds]
    can_be_full: bool = True  # not if data decides a size, which then falls short of its bound


def _sentence(rng: Generator, length: int) -> Feeds:
    return tokens(rng, 1, length) | {"token_type_ids": np.zeros((1, length), np.int64)}


def _sequences(rng: Generator, time: int) -> Feeds:
    return {"x": normal(rng, time, 16, 80), "lengths": np.linspace(time, time // 2, 16).astype(np.int64)}


def _phonemes(rng: Generator, length: int) -> Feeds:
    scales = np.array([0, 1, 0], np.float32)  # without noise
    return {"input": rng.integers(14, 60, (1, length)), "input_lengths": np.array([length]), "scales": scales}


# By the name of a model in the zoo.
STREAMS = {
    "minilm": Stream(range(64, 256), _sentence),
    "ocr_read": Stream(range(160, 480), lambda rng, width: {"x": normal(rng, 4, 3, 48, width)}),
    "piper_tts": Stream(range(40, 100), _phonemes, can_be_full=False),
    "recurrent": Stream(range(80, 240), _sequences),
    "unet": Stream(range(64, 256, 4), lambda rng, width: {"image": normal(rng, 1, 3, 96, width)}),
}


def measure(case: zoo.Case, stream: Stream, calls: int, setting: Setting) -> dict[str, float]:
    rng = np.random.default_rng(0)
    feeds = [stream.inputs(rng, point["size"]) for point in sweep.draw({"size": stream.sizes}, calls, seed=0)]
    wanted = list(map(reference_engine(case.path).run, feeds))
    theirs = [seconds for seconds, _ in sweep.time_peer(setting.onnxruntime(case.path), feeds)]
    model, visits = setting.load(case), []
    for inputs, want in zip(feeds, wanted, strict=True):
        visit, outputs = sweep.visit(model, inputs)
        verified(outputs, want, case.tolerance)
        visits.append(visit)
    half, firsts = len(visits) // 2, [visit.calls[0] for visit in visits]
    return {
        "calls": len(visits),
        "first_call": firsts[0],
        "warm_up_in_first_calls": sum(firsts[:half]) / firsts[0],
        "compiled_in_warm_up": sum(visit.compiled for visit in visits[:half]),
        "compiled_later": sum(visit.compiled for visit in visits[half:]),
        "steady_over_onnxruntime": sum(visit.steady for visit in visits[half:]) / sum(theirs[half:]),
        "later_over_onnxruntime": sum(firsts[half:]) / sum(theirs[half:]),
    } | ({"full_over_exact": _full_over_exact(case, feeds, setting)} if stream.can_be_full else {})


def _full_over_exact(case: zoo.Case, feeds: Sequence[Feeds], setting: Setting) -> float:
    """The time of a padded program with no room to spare, over that of the exact one, on the first inputs.

    It pads the axes that change in the stream, to just their real sizes.
    """
    inputs = feeds[0]
    model = onnx2jax.load(case.path, precision=setting.precision, buckets=False)
    given = {
        name: onnx2jax.Padded(
            x, {i: n for i, n in enumerate(x.shape) if any(other[name].shape[i] != n for other in feeds)}
        )
        for name, x in inputs.items()
    }
    contenders = {
        "exact": timing.awaited(model.run, inputs),
        "padded": timing.awaited(lambda: model.padded(**given)),
    }
    times = timing.race(contenders, setting.schedule)
    return times["padded"].over(times["exact"])


def streams(names: Sequence[str], setting: Setting) -> Report:
    found = {}
    for name in harness.chosen(names, STREAMS):
        case = zoo.fetch(name, setting.zoo)
        with progress(name):
            found[name] = measure(case, STREAMS[name], _CALLS.value, setting)
    heads = [
        "first call",
        "warm-up, in first calls",
        "compiled then, later",
        "steady ratio",
        "with compiling",
        "full over exact",
    ]
    rows = [
        [
            name,
            duration(x["first_call"]),
            f"{x['warm_up_in_first_calls']:.1f}",
            f"{x['compiled_in_warm_up']}, {x['compiled_later']}",
            f"{x['steady_over_onnxruntime']:.2f}",
            f"{x['later_over_onnxruntime']:.2f}",
            f"{x['full_over_exact']:.2f}" if "full_over_exact" in x else "-",
        ]
        for name, x in found.items()
    ]
    rows.insert(0, ["model", *heads])
    return Report({"streams": found, "table": rows}, table(rows))


if __name__ == "__main__":
    harness.start(streams)
