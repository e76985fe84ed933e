"""What a decoder keeps from one step to the next."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

HISTORY = ""  # the key in `others` of the ids so far. No input has this name
NO_TOKEN = -1  # in place of an id: for an embedding, or where there are no valid logits


class DecoderCache(NamedTuple):
    """A decoder's state. Each leaf has the batch axis first, so `jax.tree.map` can reorder rows."""

    states: dict[str, jax.Array]  # by the names of the model's inputs, with zeros after a row's tokens
    others: dict[str, jax.Array]  # the model's remaining inputs for each row, and the HISTORY
    sizes: dict[str, jax.Array]  # the real size of each axis on which those are padded
    lengths: jax.Array  # how many tokens each row has seen
    valid_rows: jax.Array  # False for a row that outgrew `max_length`, or has a token that the model rejects

    @property
    def valid(self) -> jax.Array:
        """True if every row of the batch is valid. The logits of an invalid row are NaN."""
        return self.valid_rows.all(-1)


jax.export.register_namedtuple_serialization(DecoderCache, serialized_name="onnx2jax.Cache")


def updated(cache: DecoderCache, changes: DecoderCache) -> DecoderCache:
    """The next cache. What a call leaves as it is does not pass through it, where it would be copied."""
    return changes._replace(
        states=cache.states | changes.states, others=cache.others | changes.others, sizes=cache.sizes
    )


def recorded(changes: DecoderCache, before: DecoderCache, tokens: jax.Array) -> DecoderCache:
    """Adds the new history to `changes`. The `tokens` that made them are [batch, n] ids, or embeddings."""
    history, start = before.others[HISTORY], before.lengths[:, None]
    is_id = tokens.ndim == 2 and jnp.issubdtype(tokens.dtype, jnp.integer)
    ids = tokens.astype(jnp.int32) if is_id else jnp.full(tokens.shape[:2], NO_TOKEN, jnp.int32)
    places = jnp.arange(history.shape[1], dtype=jnp.int32)[None]
    placed = ids if ids.shape[1] == 1 else jnp.take_along_axis(ids, places - start, 1, mode="clip")
    is_new = (places >= start) & (places < changes.lengths[:, None])
    return changes._replace(others={HISTORY: jnp.where(is_new, placed, history)})
