"""`Decoder.generate` beside a plain loop over ONNX Runtime, on a short prompt.

python -m benchmarks.decoding                      the zoo's language model
python -m benchmarks.decoding smollm2 my/model.onnx   also your own, which must have no encoder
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
from onnx2jax.core.text import table
from onnx2jax.measuring.timing import awaited, race

PROMPT, STEPS = (504, 3575, 282, 4649, 314, 260, 2240), 64


def plain_loop(engine: Engine, decoder: onnx2jax.Decoder, steps: int) -> list[int]:
    """Greedy tokens from a cache that grows. The decoder only tells what each input is for."""
    found, outputs = decoder._static.conventions, [y.name for y in decoder.model.outputs]
    empty = decoder._graphs(decoder._empty_cache(1, {}), decoder.max_length)._first[0]
    cache = {name: np.zeros(x.shape, x.dtype) for name, x in empty.items()}
    tokens, seen = list(PROMPT), 0
    for _ in range(steps):
        made = {"mask": np.ones((1, len(tokens)), np.int64), "positions": np.arange(seen, len(tokens))[None]}
        inputs = {found.tokens: np.array([tokens[seen:]]), **{name: made[role] for name, role in found.made}}
        results = dict(zip(outputs, engine.call(inputs | cache), strict=True))
        cache, seen = {name: results[output] for name, output in found.states}, len(tokens)
        tokens.append(int(results[found.logits][0, -1].argmax()))
    return tokens[len(PROMPT) :]


def decoding(names: Sequence[str], setting: Setting) -> Report:
    rows = [["model", "onnx2jax, tokens a second", "ONNX Runtime, tokens a second", "time ratio"]]
    for name in names or ["smollm2"]:
        path = zoo.fetch(name, setting.zoo).path if name in zoo.MODELS else Path(name)
        with progress(name):
            decoder = onnx2jax.Decoder(onnx2jax.load(path, precision=setting.precision), len(PROMPT) + STEPS)
            ours = awaited(decoder.generate, np.array([PROMPT]), STEPS)
            harness.verified(
                np.array(ours())[0, :8], np.array(plain_loop(reference_engine(path), decoder, 8))
            )
            theirs = partial(plain_loop, setting.onnxruntime(path), decoder, STEPS)
            times = race({"ours": ours, "theirs": theirs}, setting.schedule)
        rates = (f"{STEPS / x.seconds:.0f}" for x in times.values())
        rows.append([path.absolute().parent.name, *rates, f"{times['ours'].over(times['theirs']):.2f}"])
    return Report({"table": rows}, table(rows))


if __name__ == "__main__":
    harness.start(decoding)
