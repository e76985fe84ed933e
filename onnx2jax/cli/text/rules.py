"""A publisher's rules on the logits, such as a repetition penalty, as a `process` function for a decoder."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from onnx2jax.cli.text.settings import Ids, Settings
from onnx2jax.core.dtypes import Array

_ANY = -1  # in a pattern of tokens


class Rules:
    """Applies the settings in the order of transformers, so a later rule overrides an earlier one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __call__(
        self, start: jax.Array, end: jax.Array, logits: jax.Array, tokens: jax.Array, lengths: jax.Array
    ) -> jax.Array:
        """The new logits. The prompt has `start` tokens, and with its answer at most `end`."""
        rows = jax.vmap(self._row, (None, None, 0, 0, 0))
        return rows(start, end, logits.astype(jnp.promote_types(logits.dtype, np.float32)), tokens, lengths)

    def _row(
        self, start: jax.Array, end: jax.Array, logits: jax.Array, tokens: jax.Array, length: jax.Array
    ) -> jax.Array:
        settings, size = self._settings, len(logits)

        def among(ids: Sequence[int] | jax.Array, holds: jax.Array | bool = True) -> jax.Array:
            """Marks those of the ids for which a condition holds."""
            places = jnp.where(holds, jnp.asarray(ids, np.int32), size)
            return jnp.zeros(size, bool).at[places].set(True, mode="drop")

        if (penalty := settings.repetition_penalty) != 1:
            seen = among(tokens, jnp.arange(len(tokens)) < length)
            logits = jnp.where(seen, jnp.where(logits < 0, logits * penalty, logits / penalty), logits)

        least = settings.min_length if settings.min_new_tokens is None else start + settings.min_new_tokens
        banned = among(settings.eos_token_id, length < least)
        if 0 < (n := settings.no_repeat_ngram_size) <= len(tokens):
            grams = jnp.stack([jnp.roll(tokens, -i) for i in range(n)], 1)
            banned |= among(
                grams[:, -1], _is_next(grams, tokens, length) & (jnp.arange(len(tokens)) + n <= length)
            )
        if words := [x for x in settings.bad_words_ids if x[1:] or x[0] not in settings.eos_token_id]:
            banned |= among([x[-1] for x in words], _is_next(_aligned(words), tokens, length))
        logits = jnp.where(banned, -np.inf, logits)

        forced = [(place, (token,)) for place, token in settings.forced_decoder_ids]
        for place, ids in (
            *forced,
            (1, settings.forced_bos_token_id),
            (end - 1, settings.forced_eos_token_id),
        ):
            if ids:
                logits = jnp.where(length == place, jnp.where(among(ids), 0, -np.inf), logits)

        first = jnp.maximum(start, 1 + bool(settings.forced_bos_token_id))  # the first free place
        suppressed = among(settings.suppress_tokens) | among(settings.begin_suppress_tokens, length == first)
        return jnp.where(suppressed, -np.inf, logits)


def _aligned(words: Sequence[Ids]) -> Array:
    """The words as rows that end together."""
    width = max(map(len, words))
    return np.array([(*[_ANY] * (width - len(x)), *x) for x in words], np.int32)


def _is_next(patterns: jax.Array | Array, tokens: jax.Array, length: jax.Array) -> jax.Array:
    """For each pattern, whether the row's last tokens are all of it but its own last."""
    places = length + jnp.arange(1 - patterns.shape[1], 0)
    recent = jnp.where(places >= 0, tokens[places], _ANY)[None]
    return ((patterns[:, :-1] == recent) | (patterns[:, :-1] == _ANY)).all(1)
