"""Beam search, against a search through every sequence and a plain one in Python."""

from itertools import product

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Decoder, InputError
from tests.generation import decoders
from tests.generation.decoders import VOCABULARY


@pytest.fixture(scope="module")
def decoder():
    return Decoder(onnx2jax.load(decoders.plain()), 12)


def chances(decoder, sequences):
    """The log-probabilities of the token after each sequence, in batches of one size."""
    ids, lengths = decoders.batched([*sequences, *[[0] * 8] * (144 - len(sequences))])
    return np.asarray(jax.nn.log_softmax(decoder.prefill(ids, lengths)[0]))[: len(sequences)]


def searched(decoder, prompt, steps, count, stop, penalty):
    """Keeps `count` running sequences until the end, and returns the best finished one."""
    running, finished = [(0.0, [])], []
    for step in range(1, steps + 1):
        rows = chances(decoder, [prompt + x for _, x in running])
        pairs = product(zip(running, rows, strict=True), range(VOCABULARY))
        ranked = sorted(((score + row[t], [*x, t]) for ((score, x), row), t in pairs), reverse=True)
        finished += [(s / step**penalty, x) for s, x in ranked[:count] if x[-1] in stop or step == steps]
        running = [(s, x) for s, x in ranked if x[-1] not in stop][:count]
    best = max(finished)[1]
    return best + best[-1:] * (steps - len(best))


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_each_row_gets_its_best_sequence(decoder, penalty):
    prompts = [[9, 4, 7], [1]]
    stop = [int(x) for x in np.argsort(-chances(decoder, prompts))[:, 1]]
    ids, lengths = decoders.batched(prompts)
    got = decoder.generate(ids, 5, lengths, stop, beams=3, length_penalty=penalty, early_stopping="never")
    assert got.tolist() == [searched(decoder, x, 5, 3, stop, penalty) for x in prompts]


def test_enough_beams_find_the_likeliest_of_all_sequences(decoder):
    first, second = chances(decoder, [[2]])[0], chances(decoder, [[2, t] for t in range(VOCABULARY)])
    want = np.unravel_index((first[:, None] + second).argmax(), second.shape)
    run = jax.jit(lambda decoder, ids: decoder.generate(ids, 2, beams=VOCABULARY + 2))
    assert run(decoder, np.array([[2], [99]])).tolist() == [list(want), [-1, -1]]


def test_mistakes(decoder):
    with pytest.raises(InputError, match="does not sample"):
        decoder.generate([[1]], 2, beams=2, temperature=1, rng_key=jax.random.key(0))
    with pytest.raises(InputError, match="beams is 0"):
        decoder.generate([[1]], 2, beams=0)
    with pytest.raises(InputError, match=r"process must return floats of shape \[1, 11\]"):
        decoder.generate([[1]], 2, process=lambda logits, *_: logits[0])
