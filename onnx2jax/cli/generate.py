"""Answer a prompt with a language model as its publisher set it up, and stream the text.

examples:
  onnx2jax generate smollm2 --prompt "What is the capital of France?"
  onnx2jax generate smollm2 --system "Answer in one word."
  onnx2jax generate model.onnx --raw --prompt "Once upon a time" --temperature 0.8 --seed 1
  onnx2jax generate t5 --prompt "translate English to German: Good morning" --beams 4
  onnx2jax generate whisper -i input_features=mel.npy
"""

import argparse
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnx2jax.cli import arguments, console
from onnx2jax.cli.console import Report
from onnx2jax.cli.text import files
from onnx2jax.cli.text.chat import read_template
from onnx2jax.cli.text.settings import Settings, read_settings
from onnx2jax.cli.text.streaming import Stream, speech_start
from onnx2jax.core import InputError
from onnx2jax.core.text import duration
from onnx2jax.generation.sampling import checked_sampler
from onnx2jax.model import Model

_ENCODED = "encoder_hidden_states"
_MAX_TOKENS, _TOP_K = 128, 50  # where nothing sets them. The second is for settings that ask to sample


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count, amount = parser.add_argument, arguments.count, arguments.amount
    add("--prompt", metavar="TEXT", help="without it, each line of the standard input is one")
    add("--system", metavar="TEXT", help="a system message, for the chat template")
    add(
        "--raw", action="store_true", help="add no chat template, and none of a speech decoder's first tokens"
    )
    add("--tokenizer", metavar="FILE", type=Path, help="in place of the tokenizer.json beside the model")
    add("-i", "--input", metavar="NAME=PATH", action="append", default=[], help="another input; repeatable")
    add("--seed", type=count, default=0, help="for sampling (default: 0)")
    add = parser.add_argument_group("in place of the publisher's settings").add_argument
    add("--max-tokens", metavar="N", type=count, help=f"new ones (default: {_MAX_TOKENS})")
    add("--min-tokens", metavar="N", type=count, help="new ones before an end token")
    add("--temperature", metavar="T", type=amount, help="above 0 samples, and 0 takes the likeliest token")
    add("--top-k", metavar="K", type=count, help="sample among the K likeliest tokens; 0 for all")
    add("--top-p", metavar="P", type=amount, help="sample among the likeliest, up to this mass")
    add("--beams", metavar="N", type=count, help="above 1, search with so many sequences")
    add("--repetition-penalty", metavar="R", type=amount, help="above 1 makes earlier tokens less likely")
    add("--no-repeat-ngram", metavar="N", type=count, help="never repeat N tokens in a row; 0 for no ban")
    add("--stop", metavar="ID", type=count, action="append", help="a token to end at; repeatable")


def execute(args: argparse.Namespace) -> Report:
    if args.dim or args.tensor:
        raise InputError("generate chooses its own sizes and outputs, so it takes neither --dim nor --tensor")
    args.model = files.decoder_path(args.model)
    speaker = _Speaker(args)
    if args.prompt is not None or speaker.listens:
        return speaker.answer(args.prompt or "")
    turns = []
    for line in _typed_lines():
        turns.append((report := speaker.answer(line)).data)
        if not args.json:
            console.stream("\n")
        console.note(report.afterword)
    return Report({"turns": turns}, [])


def _typed_lines() -> Iterator[str]:
    """The lines of the standard input that are not blank."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = sys.stdin.readline()
        except UnicodeError as error:
            raise InputError(f"cannot read the standard input: {error}") from None
        if not line:
            return
        if text := line.removeprefix("\ufeff").strip():
            yield text


def _with_flags(settings: Settings, args: argparse.Namespace) -> Settings:
    """The settings after the flags. A flag that asks to sample or to search turns off the other."""
    if args.beams == 0 or args.repetition_penalty == 0:
        raise InputError("--beams and --repetition-penalty must be above 0")
    if (args.beams or 1) > 1 and args.temperature:
        raise InputError("a beam search does not sample: leave out either --beams or --temperature")
    checked_sampler(0, None, args.top_p, None)
    flags: dict[str, Any] = {
        "max_new_tokens": args.max_tokens,
        "min_new_tokens": args.min_tokens,
        "do_sample": bool(args.temperature)
        if args.temperature is not None or (args.beams or 1) > 1
        else None,
        "temperature": args.temperature,
        "top_k": _TOP_K
        if (args.top_k, settings.top_k, settings.do_sample) == (None, None, True)
        else args.top_k,
        "top_p": args.top_p,
        "num_beams": 1 if args.temperature else args.beams,
        "repetition_penalty": args.repetition_penalty,
        "no_repeat_ngram_size": args.no_repeat_ngram,
        "eos_token_id": args.stop and tuple(args.stop),
    }
    settings = replace(settings, **{key: x for key, x in flags.items() if x is not None})
    if settings.do_sample and settings.num_beams > 1:
        warnings.warn("do_sample with num_beams is not supported, so it samples one sequence", stacklevel=1)
        return replace(settings, num_beams=1)
    return settings


class _Speaker:
    """A model with all that lies beside it. With a chat template, it remembers the conversation."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args, settings = args, _with_flags(read_settings(args.model), args)
        model = arguments.load_model(args)
        path = args.tokenizer or files.tokenizer_path(args.model)
        self._tokenizer, self._template = (
            files.Tokenizer(path),
            None if args.raw else read_template(args.model, path),
        )
        if args.system is not None and self._template is None:
            why = "--raw turns it off" if args.raw else "the model has none"
            raise InputError(f"--system is for a chat template, but {why}")
        if self._template and not settings.eos_token_id:
            end = self._tokenizer.encode(self._template.special_tokens.get("eos_token", ""), is_whole=False)
            settings = replace(settings, eos_token_id=tuple(end))
        self._messages = [] if args.system is None else [{"role": "system", "content": args.system}]
        self._names = {x.name for x in model.inputs}
        self._encoder = self._read_encoder()
        heard = [x for x in (self._encoder.inputs if self._encoder else ()) if x.name not in self._names]
        self._given = arguments.given_inputs([*model.inputs, *heard], args.input)
        self._has_encoder = _ENCODED in self._names or bool(settings.decoder_start_token_id and self._given)
        self._encodes_text = _ENCODED in self._names and not self._given.keys() & {
            _ENCODED,
            *(x.name for x in heard),
        }
        self.listens = self._has_encoder and not self._encodes_text  # its input is not the prompt
        self._settings, self._is_speech = settings, self.listens and bool(settings.no_timestamps_token_id)
        rules = (
            replace(settings, forced_decoder_ids=()) if self._is_speech else settings
        )  # they are in its start
        self._stream = Stream(model, rules, args.seed, has_turns=args.prompt is None and not self.listens)
        self._stream.restart(self._given)

    def answer(self, typed: str) -> Report:
        """Streams the answer to a prompt, and reports it."""
        times, settings = [time.perf_counter()], self._settings
        prompt = self._prompt(typed)
        count = settings.max_length - len(prompt) if settings.max_length > len(prompt) else _MAX_TOKENS
        tokens, text, decode = list[int](), "", self._tokenizer.decoder_after(prompt)
        for token in self._stream.tokens(
            prompt, count if settings.max_new_tokens is None else settings.max_new_tokens
        ):
            tokens.append(token)
            times.append(time.perf_counter())
            if token in settings.eos_token_id:
                break
            text += (piece := decode(token) or "")
            if not self._args.json:
                console.stream(piece)
        self._messages.append({"role": "assistant", "content": text})
        return _report(text, tokens, times[:2] if settings.num_beams > 1 else times)

    def _prompt(self, typed: str) -> list[int]:
        """The decoder's first tokens. It runs the encoder, if there is one."""
        settings, encode = self._settings, self._tokenizer.encode
        if self._template and not self._is_speech:
            self._messages.append({"role": "user", "content": typed})
            ids = encode(self._template.render(self._messages), is_whole=False)
        else:
            ids = encode(typed, is_whole=not self.listens)
        start = list(settings.decoder_start_token_id or settings.bos_token_id)
        if _ENCODED in self._names - self._given.keys():
            self._stream.restart(self._encoded(ids))
        if self._encodes_text:
            ids = start
        elif self.listens and not self._args.raw and ids[: len(start)] != start:
            room = max(settings.max_length, _MAX_TOKENS)
            ids = speech_start(self._stream, settings, ids, room) if self._is_speech else [*start, *ids]
        if not (ids := ids or start):
            raise InputError(
                "the prompt has no tokens, and no configuration beside the model names a first one"
            )
        return ids

    def _read_encoder(self) -> Model | None:
        if _ENCODED not in self._names or any(x.startswith(f"{_ENCODED}=") for x in self._args.input):
            return None
        if (path := files.encoder_path(self._args.model)) is None:
            return None
        return arguments.load_model(argparse.Namespace(**vars(self._args) | {"model": path}))

    def _encoded(self, prompt: list[int]) -> Mapping[str, object]:
        """The decoder's other inputs, once the encoder has read the prompt or the inputs that were given."""
        if self._encoder is None:
            raise InputError(f"there is no encoder beside the model. Pass its output with -i {_ENCODED}=FILE")
        ids = np.array([prompt], np.int64)
        known = (
            {"input_ids": ids, "attention_mask": np.ones_like(ids)} if self._encodes_text else {}
        ) | self._given
        if lacking := [x.name for x in self._encoder.inputs if x.name not in known]:
            raise InputError(
                f'the encoder takes "{lacking[0]}", which is not text. Pass it with -i {lacking[0]}=FILE'
            )
        with console.progress("encoding"):
            states, *_ = self._encoder.run({x.name: known[x.name] for x in self._encoder.inputs}).values()
        made = {_ENCODED: states, "encoder_attention_mask": np.ones(states.shape[:2], np.int64)}
        return {name: x for name, x in (made | self._given).items() if name in self._names}


def _report(text: str, tokens: list[int], times: list[float]) -> Report:
    # The first two tokens wait for a compilation each.
    rate = (len(times) - 3) / (times[-1] - times[2]) if len(times) > 3 else None
    first = times[1] - times[0] if tokens else None
    summary = [f"{len(tokens)} token{'s' * (len(tokens) != 1)}"]
    summary += [] if first is None else [f"the first after {duration(first)}"]
    summary += [] if rate is None else [f"{rate:.1f} tokens a second"]
    data = {"text": text, "tokens": tokens, "seconds_to_first_token": first, "tokens_per_second": rate}
    return Report(data, [], afterword=", ".join(summary))
