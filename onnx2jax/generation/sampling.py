"""Chooses the next tokens from their logits."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from onnx2jax.core import DynamicShapeError, InputError
from onnx2jax.core.dtypes import Array
from onnx2jax.generation.cache import NO_TOKEN
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.keys import checked_key, key_data

_RUN = 256


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampler:
    """How tokens are chosen: greedily if there is no key. Other numbers need no new compilation."""

    key: Tensor | None = None
    temperature: Tensor | None = None
    top_p: Tensor | None = None
    top_k: int | None = field(default=None, metadata={"static": True})

    def choose(self, logits: jax.Array, step: ArrayLike) -> jax.Array:
        """Picks a token for each row of logits. The temperature applies first, then `top_k`, then `top_p`."""
        logits = logits.astype(jnp.promote_types(logits.dtype, np.float32))
        best = _best(logits)
        if self.key is None or self.temperature is None:
            return best
        tokens = jnp.broadcast_to(jnp.arange(logits.shape[-1], dtype=np.int32), logits.shape)
        if self.top_k is not None and self.top_k < logits.shape[-1]:
            logits, tokens = lax.top_k(logits, self.top_k)
        logits = (logits - logits.max(-1, keepdims=True)) / self.temperature
        if self.top_p is not None:
            logits = jnp.where(_nucleus(jax.nn.softmax(logits), self.top_p), logits, -np.inf)
        key = jax.random.fold_in(checked_key(self.key), step)
        drawn = jnp.take_along_axis(tokens, jax.random.categorical(key, logits)[:, None], -1)[:, 0]
        return jnp.where((self.temperature > 0) & (best != NO_TOKEN), drawn, best)


def _nucleus(probabilities: jax.Array, mass: Tensor) -> jax.Array:
    """Marks the fewest, likeliest tokens that have this much probability. Equal ones go together.

    Positive floats are ordered as their bits are, so the least of them is found a bit at a time, which
    spares a sort of the whole vocabulary.
    """
    bits = lax.bitcast_convert_type(probabilities.astype(np.float32), np.int32)

    def refined(place: jax.Array, least: jax.Array) -> jax.Array:
        higher = least | (2**30 >> place).astype(np.int32)
        enough = jnp.where(bits >= higher, probabilities, 0).sum(-1, keepdims=True) >= mass
        return jnp.where(enough, higher, least)

    inside: jax.Array = bits >= lax.fori_loop(0, 31, refined, jnp.zeros_like(bits[:, :1]))
    return inside


def check_tokens(tokens: Array, lengths: Array) -> None:
    """Raises if a row of `tokens`, which follow prompts of these lengths, had invalid logits."""
    for row, step in np.argwhere(tokens == NO_TOKEN)[:1]:
        raise DynamicShapeError(
            f"row {row} has no valid logits after {lengths[row] + step} tokens. The model may not take "
            "so many, or a rule has banned every token. Call the model directly to see any error"
        )


def checked_sampler(
    temperature: ArrayLike, top_k: int | None, top_p: ArrayLike | None, key: object
) -> Sampler:
    heat, mass = _number("temperature", temperature), None if top_p is None else _number("top_p", top_p)
    if not is_traced(heat) and not 0 <= heat < np.inf:
        raise InputError(f"temperature is {temperature}, but must be 0 or more")
    if mass is not None and not is_traced(mass) and not 0 < mass <= 1:
        raise InputError(f"top_p is {top_p}, but must be above 0 and at most 1")
    if top_k is not None and (not isinstance(top_k, int | np.integer) or top_k < 1):
        raise InputError(f"top_k is {top_k!r}, but must be an int of at least 1, or None for no limit")
    if not is_traced(heat) and heat == 0:
        return Sampler()
    if key is None:
        raise InputError("a temperature above 0 needs rng_key=, such as jax.random.key(0)")
    return Sampler(key_data(key), heat, mass, None if top_k is None else int(top_k))


def _number(name: str, given: ArrayLike) -> Tensor:
    x = given if isinstance(given, jax.core.Tracer) else np.asarray(given)
    if x.shape or x.dtype.kind not in "iuf":
        raise InputError(f"{name} must be one number, not {given!r}. To use several, map with jax.vmap")
    result: Tensor = x.astype(np.float32)
    return result


def _best(logits: jax.Array) -> jax.Array:
    """The first likeliest token of each row, or NO_TOKEN where a logit is NaN or all tokens are banned.

    XLA's argmax takes one element at a time, so it sees only the maxima of runs, and then the best run.
    """
    spare, rows = -logits.shape[-1] % _RUN, len(logits)
    runs = jnp.pad(logits, ((0, 0), (0, spare)), constant_values=-np.inf).reshape(rows, -1, _RUN)
    peaks = runs.max(-1)
    run = lax.argmax(peaks, 1, np.int32)
    place = lax.argmax(jnp.take_along_axis(runs, run[:, None, None], 1)[:, 0], 1, np.int32)
    has_none = jnp.isnan(abs(logits).sum(-1)) | (peaks == -np.inf).all(-1)
    return jnp.where(has_none, NO_TOKEN, run * _RUN + place)
