"""Generates tokens one at a time. Its cache grows as needed, and lasts from one turn to the next."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.tree_util import Partial

from onnx2jax.cli import console
from onnx2jax.cli.text.rules import Rules
from onnx2jax.cli.text.settings import Settings
from onnx2jax.core import InputError
from onnx2jax.generation.cache import DecoderCache
from onnx2jax.generation.decoder import Decoder
from onnx2jax.generation.loops import Process, processed
from onnx2jax.generation.sampling import Sampler, check_tokens, checked_sampler
from onnx2jax.model import Model

_FIRST_ROOM = 256  # new tokens. A step costs more in a longer cache, and a longer cache a compilation


@jax.jit
def _choose(sampler: Sampler, rules: Process, logits: jax.Array, cache: DecoderCache, step: int) -> jax.Array:
    return sampler.choose(processed(rules, logits, cache), step)


class Stream:
    """A model with its settings, and the tokens that it has read."""

    def __init__(self, model: Model, settings: Settings, seed: int, *, has_turns: bool) -> None:
        temperature, key = settings.temperature * settings.do_sample, jax.random.key(seed % 2**32)
        self._sampler = checked_sampler(temperature, settings.top_k or None, settings.top_p, key)
        self._model, self._settings, self._rules, self._has_turns = (
            model,
            settings,
            Rules(settings),
            has_turns,
        )
        self._decoder: Decoder | None = None
        self._cache: DecoderCache | None = None
        self._others: Mapping[str, object] = {}
        self._read: list[int] = []
        self._drawn = 0

    def restart(self, others: Mapping[str, object]) -> None:
        """Forgets all tokens, and takes the model's other inputs from now on."""
        self._others, self._cache = others, None

    def tokens(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """Up to `count` tokens that follow a prompt, of which the last may be an end token."""
        settings, tokens, end = self._settings, list(prompt), len(prompt) + count
        rules = Partial(self._rules, np.int32(len(prompt)), np.int32(end))
        if settings.num_beams > 1:
            with console.progress("searching"):
                found = self._holding(end, end).generate(
                    np.array([prompt]), count, stop=settings.eos_token_id, process=rules,
                    beams=settings.num_beams, length_penalty=settings.length_penalty,
                    early_stopping=settings.early_stopping,
                    **self._others,  # type: ignore[arg-type]
                )  # fmt: skip
            yield from found[0].tolist()
            return
        while len(tokens) < end:
            logits, cache = self.logits_after(tokens, end)
            token = np.asarray(_choose(self._sampler, rules, logits, cache._replace(states={}), self._drawn))
            check_tokens(token[:, None], np.array([len(tokens)]))
            self._drawn += 1
            tokens.append(int(token[0]))
            yield tokens[-1]

    def logits_after(self, tokens: list[int], end: int) -> tuple[jax.Array, DecoderCache]:
        """Reads those of the tokens that are new. The answer will have ended by `end` tokens."""
        decoder, cache, new = self._holding(len(tokens), end), self._cache, tokens[len(self._read) :]
        if cache is None or not new or tokens[: len(self._read)] != self._read:
            with console.progress("compiling"):
                logits, cache = decoder.prefill(np.array([tokens]), None, rng_key=None, **self._others)
        elif len(new) == 1:
            logits, cache = decoder.step(np.array(new), cache)
        else:
            every, cache = decoder.extend(np.array([new]), cache)
            logits = jax.device_put(np.asarray(every)[:, -1])
        self._cache, self._read = cache, list(tokens)
        return logits, cache

    def _holding(self, length: int, end: int) -> Decoder:
        """A decoder with room for `length` tokens."""
        if self._decoder is None or length > self._decoder.max_length:
            room = length + max(length, _FIRST_ROOM)
            self._decoder, self._cache = (
                Decoder(self._model, room if self._has_turns else max(min(room, end), 2)),
                None,
            )
        return self._decoder


def speech_start(stream: Stream, settings: Settings, typed: list[int], room: int) -> list[int]:
    """A speech decoder's first tokens, for its language and task, and then the `typed` ones.

    Those may begin with a language or a task. A language that nothing sets is the likeliest one.
    """
    start, forced = list(settings.decoder_start_token_id), [token for _, token in settings.forced_decoder_ids]
    if not settings.is_multilingual or not (settings.lang_to_id and settings.task_to_id):
        marks = [*forced, *(x for x in settings.no_timestamps_token_id if x not in forced)]
        return [*start, *marks, *(x for x in typed if x not in marks)]
    languages, tasks, given = (
        list(settings.lang_to_id.values()),
        list(settings.task_to_id.values()),
        list[int](),
    )
    while typed and typed[0] in (*languages, *tasks, *settings.no_timestamps_token_id):
        given, typed = [*given, typed[0]], typed[1:]
    for name, known in ((settings.language, settings.lang_to_id), (settings.task, settings.task_to_id)):
        if name and name not in known and not any(x in known.values() for x in given):
            raise InputError(
                f'the settings ask for "{name}", which has no token. '
                f'Give one as the prompt, such as "<|{min(known)}|>"'
            )
        given += [known[name]] if name in known else []
    language = next((x for x in (*given, *forced) if x in languages), None)
    if language is None:
        language = languages[np.asarray(stream.logits_after(start, room)[0])[0, languages].argmax()]
    task = next((x for x in (*given, *forced) if x in tasks), settings.task_to_id.get("transcribe", tasks[0]))
    return [*start, language, task, *settings.no_timestamps_token_id, *typed]
