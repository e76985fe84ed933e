"""What a decoder keeps from one step to the next."""

from typing import NamedTuple

import jax


class DecoderCache(NamedTuple):
    """A decoder's state. Each leaf has the batch axis first, so `jax.tree.map` can reorder rows."""

    states: dict[str, jax.Array]  # by the names of the model's inputs, with zeros after a row's tokens
    others: dict[str, jax.Array]  # the model's remaining inputs, for each row
    sizes: dict[str, jax.Array]  # the real size of each axis on which those are padded
    lengths: jax.Array  # how many tokens each row has seen
    valid_rows: jax.Array  # False for a row that outgrew `max_length`, or has a token that the model rejects

    @property
    def valid(self) -> jax.Array:
        """True if every row of the batch is valid. The logits of an invalid row are NaN."""
        return self.valid_rows.all(-1)


jax.export.register_namedtuple_serialization(DecoderCache, serialized_name="onnx2jax.Cache")
