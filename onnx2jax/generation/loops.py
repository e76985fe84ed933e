"""The compiled loop that generates: it feeds each chosen token back, until all rows have stopped."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.core import InputError
from onnx2jax.generation import programs
from onnx2jax.generation.cache import HISTORY, NO_TOKEN, DecoderCache, recorded, updated
from onnx2jax.generation.graphs import DecoderGraphs
from onnx2jax.generation.sampling import Sampler
from onnx2jax.runtime.faults import marked
from onnx2jax.runtime.inputs import Tensor

Process: TypeAlias = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
Embed: TypeAlias = Callable[[jax.Array], jax.Array]


class Request(NamedTuple):
    """What the caller asks of a loop. Its functions are pytrees."""

    steps: Tensor
    stop: Tensor
    process: Process | None
    embed: Embed | None

    def has_ended(self, tokens: jax.Array) -> jax.Array:
        return (tokens == NO_TOKEN) | jnp.isin(tokens, self.stop)


def processed(process: Process | None, logits: jax.Array, cache: DecoderCache) -> jax.Array:
    """The logits after the caller's rule. Those of a row that is not valid stay NaN, whatever it does."""
    if process is None:
        return logits
    result = jnp.asarray(process(logits, cache.others[HISTORY], cache.lengths))
    if result.shape != logits.shape or not jnp.issubdtype(result.dtype, jnp.floating):
        given = f"{result.dtype}{list(result.shape)}"
        raise InputError(f"process must return floats of shape {list(logits.shape)}, not {given}")
    return jax.vmap(marked)(lax.stop_gradient(result), ~jnp.isnan(logits).any(-1))


def changing_part(graphs: DecoderGraphs, cache: DecoderCache) -> DecoderCache:
    """The part of a cache that steps change, and so that a loop carries."""
    states = {name: cache.states[name] for name in graphs.step.call.written}
    return cache._replace(states=states, others={HISTORY: cache.others[HISTORY]}, sizes={})


def fed(
    graphs: DecoderGraphs, runners: programs.Runners, embed: Embed | None, ids: jax.Array, cache: DecoderCache
) -> tuple[jax.Array, DecoderCache]:
    """Takes a step on the chosen tokens, and gives the logits and what changes."""
    tokens = ids if embed is None else lax.stop_gradient(jnp.asarray(embed(jnp.maximum(ids, 0))))
    if tokens.shape != (wanted := (len(ids), *graphs.token.shape)):
        raise InputError(f"embed must return an array of shape {list(wanted)}, not {list(tokens.shape)}")
    dtype = jax.dtypes.canonicalize_dtype(graphs.token.dtype)
    logits, changes = programs.step_batch(graphs, runners, tokens.astype(dtype), cache)
    return logits, changes if embed is None else recorded(changes, cache, ids[:, None])


class _Progress(NamedTuple):
    made: jax.Array  # how many tokens
    tokens: jax.Array  # all so far
    last: jax.Array
    changes: DecoderCache


def sample(
    graphs: DecoderGraphs,
    width: int,
    runners: programs.Runners,
    logits: jax.Array,
    cache: DecoderCache,
    request: Request,
    sampler: Sampler,
) -> jax.Array:
    """Generates `width` tokens for each row, of which the request's `steps` count."""

    def advance(now: _Progress) -> _Progress:
        logits, changes = fed(graphs, runners, request.embed, now.last, updated(cache, now.changes))
        chosen = sampler.choose(processed(request.process, logits, changes), now.made)
        last = jnp.where(request.has_ended(now.last), now.last, chosen)
        return _Progress(now.made + 1, now.tokens.at[:, now.made].set(last), last, changes)

    def goes_on(now: _Progress) -> jax.Array:
        return (now.made < request.steps) & ~request.has_ended(now.last).all()

    first = sampler.choose(processed(request.process, logits, cache), 0)
    if width == 1:
        return first[:, None]
    start = _Progress(jnp.int32(1), jnp.tile(first[:, None], width), first, changing_part(graphs, cache))
    end = lax.while_loop(goes_on, advance, start)
    return jnp.where(jnp.arange(width, dtype=jnp.int32)[None] < end.made, end.tokens, end.last[:, None])
