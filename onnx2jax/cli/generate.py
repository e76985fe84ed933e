"""Complete a prompt with a language model, and stream the text.

examples:
  onnx2jax generate model.onnx --prompt "Once upon a time"
  onnx2jax generate model.onnx --prompt "Once upon a time" --temperature 0.8 --top-p 0.9 --seed 1
  onnx2jax generate t5/decoder_model_merged.onnx --prompt "translate English to German: Good morning"
"""

import argparse
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import jax
import numpy as np

from onnx2jax.cli import arguments, console, text_files
from onnx2jax.cli.console import Report
from onnx2jax.core import InputError
from onnx2jax.core.text import duration
from onnx2jax.generation.decoder import Decoder
from onnx2jax.generation.sampling import Sampler, check_tokens, checked_sampler

_ENCODED = "encoder_hidden_states"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--prompt", metavar="TEXT", required=True, help="as the model is to see it: no chat template is added"
    )
    add("--max-tokens", metavar="N", type=arguments.count, default=128, help="new ones (default: 128)")
    add("--temperature", metavar="T", type=arguments.amount, default=0.0, help="above 0 samples (default: 0)")
    add("--top-k", metavar="K", type=arguments.count, help="sample among the K likeliest tokens")
    add("--top-p", metavar="P", type=arguments.amount, help="sample among the likeliest, up to this mass")
    add("--seed", type=arguments.count, default=0, help="for sampling (default: 0)")
    add("--stop", metavar="ID", type=arguments.count, action="append", help="a token to end at; repeatable")
    add("--tokenizer", metavar="FILE", type=Path, help="in place of the tokenizer.json beside the model")
    add("-i", "--input", metavar="NAME=PATH", action="append", default=[], help="another input; repeatable")


def execute(args: argparse.Namespace) -> Report:
    if args.dim or args.tensor:
        raise InputError("generate chooses its own sizes and outputs, so it takes neither --dim nor --tensor")
    sampler = checked_sampler(args.temperature, args.top_k, args.top_p, jax.random.key(args.seed % 2**32))
    model = arguments.load_model(args)
    tokenizer = text_files.read_tokenizer(args.model, args.tokenizer)
    stop = args.stop or text_files.special_tokens(args.model, "eos_token_id")
    prompt, others = tokenizer.encode(args.prompt), arguments.given_inputs(model.inputs, args.input)
    names = {x.name for x in model.inputs}
    if _ENCODED in names - others.keys():
        others |= {name: x for name, x in _encoded(args, prompt).items() if name in names}
        prompt = text_files.special_tokens(args.model, "decoder_start_token_id")
    if not (prompt := prompt or text_files.special_tokens(args.model, "bos_token_id")):
        raise InputError("the prompt has no tokens, and no configuration beside the model names a first one")

    decoder = Decoder(model, max(len(prompt) + args.max_tokens, 2))
    tokens, times, text, decode = list[int](), [time.perf_counter()], "", tokenizer.decoder_after(prompt)
    for token in _tokens(decoder, prompt, others, sampler, args.max_tokens):
        tokens.append(token)
        times.append(time.perf_counter())
        if token in stop:
            break
        text += (piece := decode(token) or "")
        if not args.json:
            console.stream(piece)
    # The first two tokens wait for a compilation each.
    rate = (len(times) - 3) / (times[-1] - times[2]) if len(tokens) > 2 else None
    first = times[1] - times[0] if tokens else None
    summary = [f"{len(tokens)} token{'s' * (len(tokens) != 1)}"]
    summary += [] if first is None else [f"the first after {duration(first)}"]
    summary += [] if rate is None else [f"{rate:.1f} tokens a second"]
    data = {"text": text, "tokens": tokens, "seconds_to_first_token": first, "tokens_per_second": rate}
    return Report(data, [], afterword=", ".join(summary))


def _encoded(args: argparse.Namespace, prompt: list[int]) -> dict[str, object]:
    """Runs the encoder of a model such as T5 on the prompt, and returns the decoder's inputs from it."""
    advice = f"Pass the encoder's output with -i {_ENCODED}=FILE"
    if (path := text_files.encoder_path(args.model)) is None:
        raise InputError(f"the model needs an encoder, but there is none beside it. {advice}")
    encoder, ids = (
        arguments.load_model(argparse.Namespace(**vars(args) | {"model": path})),
        np.array([prompt]),
    )
    usual = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    if unknown := [x.name for x in encoder.inputs if x.name not in usual]:
        raise InputError(f'the encoder takes "{unknown[0]}", which is not text. {advice}')
    with console.progress("encoding"):
        states, *_ = encoder.run({x.name: usual[x.name] for x in encoder.inputs}).values()
    return {_ENCODED: states, "encoder_attention_mask": usual["attention_mask"]}


def _tokens(
    decoder: Decoder, prompt: list[int], others: Mapping[str, object], sampler: Sampler, count: int
) -> Iterator[int]:
    choose = jax.jit(Sampler.choose)
    with console.progress("compiling"):
        logits, cache = decoder.prefill(np.array([prompt]), None, rng_key=None, **others)
    for i in range(count):
        token = np.asarray(choose(sampler, logits, i))
        check_tokens(token[:, None], np.array([len(prompt) + i]))
        yield int(token[0])
        if i + 1 < count:
            logits, cache = decoder.step(token, cache)
