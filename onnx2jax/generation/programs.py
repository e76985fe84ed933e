"""A decoder's functions, for `jit`. Each maps one row's bounded program over the batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.generation.cache import DecoderCache
from onnx2jax.generation.graphs import DecoderGraphs, RowProgram
from onnx2jax.generation.sampling import NO_TOKEN, Sampler
from onnx2jax.lowering.sharding import by_rows
from onnx2jax.runtime.bounded.program import trace_bounded
from onnx2jax.runtime.executable import Bound
from onnx2jax.runtime.faults import marked
from onnx2jax.runtime.inputs import Slot, Tensor
from onnx2jax.runtime.keys import folded

_Result = TypeVar("_Result")


class Runners(NamedTuple):
    """The programs that a function needs, with their weights and random keys."""

    prompt: Bound | None
    step: Bound | None
    keys: Mapping[Slot, Tensor]


def updated(cache: DecoderCache, changes: DecoderCache) -> DecoderCache:
    """The next cache. What a step leaves as it is does not pass through it, where it would be copied."""
    return changes._replace(states=cache.states | changes.states, others=cache.others, sizes=cache.sizes)


def _over_rows(
    function: Callable[..., _Result], graphs: DecoderGraphs, runners: Runners, *batched: object
) -> _Result:
    """Maps a function over rows. A batch of one is not mapped, since its updates would become scatters."""

    def one(number: jax.Array, *row: object) -> _Result:
        return function(graphs, runners._replace(keys=folded(runners.keys, number)), *row)

    numbers = jnp.arange(len(jax.tree.leaves(batched)[0]), dtype=jnp.int32)
    if len(numbers) != 1:
        return jax.vmap(one)(numbers, *batched)
    result: _Result = jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], (numbers, *batched))))
    return result


def _run(
    program: RowProgram,
    bound: Bound | None,
    keys: Mapping[Slot, Tensor],
    tokens: jax.Array,
    row: DecoderCache,
) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
    """Runs a row, and gives its logits, states and validity. A state is kept without a first axis of 1."""
    assert bound is not None
    (logits, *states), valid = trace_bounded(bound, *program.inputs(folded(keys, row.lengths), tokens, row))
    rows = (x[0] if x.shape[:1] == (1,) else x for x in states)
    return logits, dict(zip(program.call.written, rows, strict=True)), valid & row.valid_rows


def _prefill_row(
    graphs: DecoderGraphs, runners: Runners, tokens: jax.Array, row: DecoderCache
) -> tuple[jax.Array, DecoderCache]:
    """Reads one prompt. A file that takes one token at a time gets the rest of it in steps."""
    bound, length = len(tokens) if graphs.takes_prompts else 1, row.lengths
    row = row._replace(lengths=jnp.minimum(length, bound), valid_rows=(length >= 1) & (length <= len(tokens)))
    logits, states, valid = _run(graphs.prompt(bound), runners.prompt, runners.keys, tokens[:bound], row)
    row = row._replace(states=states, valid_rows=valid)

    def follow(
        now: tuple[jax.Array, DecoderCache], token: jax.Array
    ) -> tuple[tuple[jax.Array, DecoderCache], None]:
        is_real = now[1].lengths < length
        logits, changes = _step_row(graphs, runners, jnp.where(is_real, token, 0), now[1])
        return jax.tree.map(partial(jnp.where, is_real), (logits, updated(now[1], changes)), now), None

    if len(tokens) > bound:
        (logits, row), _ = lax.scan(follow, (logits, row), tokens[bound:])
    return marked(logits, row.valid_rows), row


def _step_row(
    graphs: DecoderGraphs, runners: Runners, token: jax.Array, row: DecoderCache
) -> tuple[jax.Array, DecoderCache]:
    logits, states, valid = _run(graphs.step, runners.step, runners.keys, token, row)
    return marked(logits, valid), DecoderCache(states, {}, {}, row.lengths + 1, valid)


def prefill(graphs: DecoderGraphs, *arguments: object) -> tuple[jax.Array, DecoderCache]:
    """Reads prompts. It takes the runners, the tokens and an empty cache, and gives logits and the cache."""
    return by_rows(partial(_over_rows, _prefill_row, graphs), *arguments)


def step(graphs: DecoderGraphs, *arguments: object) -> tuple[jax.Array, DecoderCache]:
    """Reads a token. It takes the runners, the tokens and the cache, and gives logits and what changes."""
    return by_rows(partial(_over_rows, _step_row, graphs), *arguments)


class _Progress(NamedTuple):
    made: jax.Array  # how many tokens
    tokens: jax.Array  # all so far
    last: jax.Array
    changes: DecoderCache


def generate(graphs: DecoderGraphs, width: int, *arguments: object) -> jax.Array:
    """Generates `width` tokens for each row, of which `steps` count. Only `width` is compiled in."""
    # Tokens have no derivative, and JAX could not take one through the loop.
    return by_rows(partial(_generate, graphs, width), *lax.stop_gradient(arguments))


def _generate(
    graphs: DecoderGraphs,
    width: int,
    runners: Runners,
    logits: jax.Array,
    cache: DecoderCache,
    sampler: Sampler,
    stop: jax.Array,
    steps: jax.Array,
) -> jax.Array:
    def has_ended(tokens: jax.Array) -> jax.Array:
        return (tokens == NO_TOKEN) | (tokens[:, None] == stop[None]).any(-1)

    def advance(now: _Progress) -> _Progress:
        fed = now.last.astype(graphs.token.dtype)
        logits, changes = _over_rows(_step_row, graphs, runners, fed, updated(cache, now.changes))
        last = jnp.where(has_ended(now.last), now.last, sampler.choose(logits, now.made))
        return _Progress(now.made + 1, now.tokens.at[:, now.made].set(last), last, changes)

    first = sampler.choose(logits, 0)
    if width == 1:
        return first[:, None]
    changes = cache._replace(
        states={x: cache.states[x] for x in graphs.step.call.written}, others={}, sizes={}
    )
    start = _Progress(jnp.int32(1), jnp.tile(first[:, None], width), first, changes)
    end = lax.while_loop(lambda now: (now.made < steps) & ~has_ended(now.last).all(), advance, start)
    return jnp.where(jnp.arange(width, dtype=jnp.int32)[None] < end.made, end.tokens, end.last[:, None])
