"""`Decoder.generate` beside a plain loop over ONNX Runtime, on a short prompt.

python -m benchmarks.decoding                      the zoo's language model
python -m benchmarks.decoding smollm2 my/model.onnx   also your own, with optimum's names and no encoder
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

import onnx2jax
from benchmarks import harness, zoo
from benchmarks.harness import Setting
from onnx2jax.cli.console import Report, progress
from onnx2jax.cli.reference import Engine, reference_engine
from onnx2jax.core.dtypes import Array
from onnx2jax.core.text import table
from onnx2jax.tuning.timing import awaited, race

PROMPT, STEPS = (504, 3575, 282, 4649, 314, 260, 2240), 64


def empty_cache(decoder: onnx2jax.Decoder) -> dict[str, Array]:
    """The cache of one row before its first token. A file may leave its other sizes open."""
    _, cache = decoder.prefill(np.array([PROMPT]))
    return {name: np.zeros((1, x.shape[-3], 0, x.shape[-1]), x.dtype) for name, x in cache.states.items()}


def plain_loop(engine: Engine, model: onnx2jax.Model, cache: dict[str, Array], steps: int) -> list[int]:
    """Greedy tokens from a cache that grows. The model only tells the names of the inputs and outputs."""
    inputs, outputs = {x.name for x in model.inputs}, [y.name for y in model.outputs]
    states = {name: name.replace("past_key_values", "present") for name in cache}
    tokens, seen = list(PROMPT), 0
    for _ in range(steps):
        made = {
            "input_ids": np.array([tokens[seen:]]),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens))[None],
        }
        given = {name: x for name, x in made.items() if name in inputs} | cache
        results = dict(zip(outputs, engine.call(given), strict=True))
        cache, seen = {name: results[output] for name, output in states.items()}, len(tokens)
        tokens.append(int(results["logits"][0, -1].argmax()))
    return tokens[len(PROMPT) :]


def decoding(names: Sequence[str], setting: Setting) -> Report:
    rows = [["model", "onnx2jax, tokens a second", "ONNX Runtime, tokens a second", "time ratio"]]
    for name in names or ["smollm2"]:
        path = zoo.fetch(name, setting.zoo).path if name in zoo.MODELS else Path(name)
        with progress(name):
            decoder = onnx2jax.Decoder(onnx2jax.load(path, precision=setting.precision), len(PROMPT) + STEPS)
            ours = awaited(decoder.generate, np.array([PROMPT]), STEPS)
            given = decoder.model, empty_cache(decoder)
            harness.verified(np.array(ours())[0, :8], np.array(plain_loop(reference_engine(path), *given, 8)))
            theirs = partial(plain_loop, setting.onnxruntime(path), *given, STEPS)
            times = race({"ours": ours, "theirs": theirs}, setting.schedule)
        rates = (f"{STEPS / x.seconds:.0f}" for x in times.values())
        rows.append([path.absolute().parent.name, *rates, f"{times['ours'].over(times['theirs']):.2f}"])
    return Report({"table": rows}, table(rows))


if __name__ == "__main__":
    harness.start(decoding)
