"""Beam search as a compiled loop. It scores and stops as the transformers library does."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from onnx2jax.core import InputError
from onnx2jax.generation.cache import NO_TOKEN, DecoderCache, updated
from onnx2jax.generation.graphs import DecoderGraphs
from onnx2jax.generation.loops import Request, changing_part, fed, processed
from onnx2jax.generation.programs import Runners
from onnx2jax.runtime.inputs import Tensor, is_traced

EarlyStopping: TypeAlias = bool | Literal["never"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Beams:
    """The settings of a search."""

    length_penalty: Tensor
    count: int = field(metadata={"static": True})
    early_stopping: EarlyStopping = field(metadata={"static": True})


def checked_beams(count: int, length_penalty: float, early_stopping: EarlyStopping) -> Beams:
    if not isinstance(count, int | np.integer) or count < 1:
        raise InputError(f"beams is {count!r}, but must be an int of at least 1, and static under jit")
    if not is_traced(length_penalty) and not (
        isinstance(length_penalty, Real) and np.isfinite(length_penalty)
    ):
        raise InputError(f"length_penalty is {length_penalty!r}, but must be a finite number")
    if early_stopping not in (True, False, "never"):
        raise InputError(f'early_stopping is {early_stopping!r}, but must be True, False or "never"')
    power = length_penalty if isinstance(length_penalty, jax.Array) else np.array(length_penalty, np.float32)
    return Beams(power, int(count), early_stopping)


class _Sequences(NamedTuple):
    scores: jax.Array  # [batch, beams], the best first, and -inf for an empty place
    tokens: jax.Array  # [batch, beams, width], with the last token repeated to the end

    def best(self, count: int) -> tuple["_Sequences", jax.Array]:
        """The `count` best of each row, and their places."""
        scores, places = lax.top_k(self.scores, count)
        return _Sequences(scores, _picked(self.tokens, places)), places


def _picked(x: jax.Array, places: jax.Array) -> jax.Array:
    return x[jnp.arange(len(x))[:, None], places]


class _Search(NamedTuple):
    made: jax.Array  # how many tokens
    running: _Sequences  # scored by the sum of their log-probabilities
    finished: _Sequences  # scored with the length penalty
    sources: jax.Array  # the beam that each running one continues
    is_open: jax.Array  # whether a row may yet find a better sequence
    is_broken: jax.Array  # whether a row has had invalid logits


def _advanced(
    now: _Search, logits: jax.Array, cache: DecoderCache, request: Request, beams: Beams
) -> _Search:
    """Chooses the next token of each beam, and sets aside the sequences that end with it."""
    (batch, count, width), vocabulary, made = now.running.tokens.shape, logits.shape[-1], now.made + 1
    chances = jax.nn.log_softmax(logits.astype(jnp.promote_types(logits.dtype, np.float32)))
    chances = processed(request.process, chances, cache).astype(np.float32).reshape(batch, count, vocabulary)
    is_alive = (now.running.scores > -np.inf)[..., None]
    totals = jnp.where(is_alive, now.running.scores[..., None] + chances, -np.inf).reshape(batch, -1)
    is_broken = now.is_broken | (now.is_open & jnp.isnan(totals).any(-1))

    # Enough candidates that `count` go on, even if every beam has each stop token among them.
    scores, places = lax.top_k(totals, count * min(1 + len(request.stop), vocabulary))
    sources, last = jnp.divmod(places, vocabulary)
    is_past = jnp.arange(width, dtype=np.int32)[None, None] < now.made
    tokens = jnp.where(is_past, _picked(now.running.tokens, sources), last[..., None])
    ends = request.has_ended(last) | (made >= request.steps)
    running, kept = _Sequences(jnp.where(ends, -np.inf, scores), tokens).best(count)

    def penalised(scores: jax.Array, length: Tensor) -> jax.Array:
        return scores / jnp.power(length.astype(np.float32), beams.length_penalty.astype(np.float32))

    ended = jnp.where(ends & now.is_open[:, None], penalised(scores, made), -np.inf)
    fresh = _Sequences(ended[:, :count], tokens[:, :count])
    finished, _ = jax.tree.map(lambda *both: jnp.concatenate(both, 1), now.finished, fresh).best(count)

    may_grow = beams.early_stopping == "never" and beams.length_penalty > 0
    hope, worst = (
        penalised(running.scores[:, 0], jnp.where(may_grow, request.steps, made)),
        finished.scores[:, -1],
    )
    is_open = now.is_open & ~is_broken & (hope > worst)
    if beams.early_stopping is True:
        is_open &= worst == -np.inf
    return _Search(made, running, finished, _picked(sources, kept), is_open, is_broken)


def search(
    graphs: DecoderGraphs,
    width: int,
    runners: Runners,
    logits: jax.Array,
    cache: DecoderCache,
    request: Request,
    beams: Beams,
) -> jax.Array:
    """The best sequence of each row as `width` tokens, of which the request's `steps` count."""
    batch, count = len(logits), beams.count
    logits, cache = jax.tree.map(lambda x: jnp.repeat(x, count, 0), (logits, cache))
    empty = _Sequences(
        jnp.full((batch, count), -np.inf, np.float32), jnp.zeros((batch, count, width), np.int32)
    )
    one, sources = empty._replace(scores=empty.scores.at[:, 0].set(0)), empty.tokens[..., 0]
    start = _Search(jnp.int32(0), one, empty, sources, jnp.ones(batch, bool), jnp.zeros(batch, bool))

    def advance(state: tuple[_Search, DecoderCache]) -> tuple[_Search, DecoderCache]:
        now, changes = state
        order = (now.sources + count * jnp.arange(batch, dtype=np.int32)[:, None]).reshape(-1)
        reordered = updated(cache, jax.tree.map(lambda x: x[order], changes))
        logits, changes = fed(
            graphs, runners, request.embed, now.running.tokens[..., -1].reshape(-1), reordered
        )
        return _advanced(now, logits, changes, request, beams), changes

    end = _advanced(start, logits, cache, request, beams)
    if width > 1:
        end, _ = lax.while_loop(lambda x: x[0].is_open.any(), advance, (end, changing_part(graphs, cache)))
    has_none = end.is_broken | (end.finished.scores[:, 0] == -np.inf)
    return jnp.where(has_none[:, None], NO_TOKEN, end.finished.tokens[:, 0])
