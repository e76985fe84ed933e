"""The random keys of a call."""

from collections.abc import Mapping

import jax
import numpy as np

from onnx2jax.core import InputError
from onnx2jax.lowering.sources import KEY_IMPLEMENTATION
from onnx2jax.runtime.inputs import Slot, Tensor, in_trace

KEY: Slot = "key"
SEEDED_KEY: Slot = "seeded key"  # for the nodes that have a `seed`
FIXED_KEY = np.zeros(2, np.uint32)


class MissingKeyError(InputError):
    """A model that draws random numbers was traced without a key."""


class Slots(dict[Slot, Tensor]):
    """A call's arrays, with the bits of its key. Without one, a key is drawn when a stage first needs it."""

    def __init__(self, arrays: dict[Slot, Tensor], key: object) -> None:
        super().__init__(arrays)
        self._is_traced = key is None and in_trace()
        if key is not None:
            self[KEY] = self[SEEDED_KEY] = key_data(key)

    def __missing__(self, slot: Slot) -> Tensor:
        if slot == SEEDED_KEY:
            return FIXED_KEY
        if slot != KEY:
            raise KeyError(slot)
        if self._is_traced:
            raise MissingKeyError(
                "the model draws random numbers, so under jit, vmap, grad or an export it needs a key: pass "
                "rng_key=jax.random.key(...). To switch off Dropout instead, use load(..., training=False)"
            )
        return self.setdefault(KEY, np.random.default_rng().integers(2**32, size=2, dtype=np.uint32))


def key_data(key: object) -> Tensor:
    """The bits of a key of any implementation."""
    if isinstance(key, jax.Array) and jax.numpy.issubdtype(key.dtype, jax.dtypes.prng_key) and not key.shape:
        if str(jax.random.key_impl(key)) == KEY_IMPLEMENTATION:
            return jax.random.key_data(key)
        return jax.random.bits(key, (2,), np.uint32)
    if isinstance(key, jax.Array | np.ndarray) and key.dtype == np.uint32 and key.shape == (2,):
        return key.copy() if isinstance(key, np.ndarray) else key
    raise InputError("rng_key must be one key, such as jax.random.key(0). To use several, map with jax.vmap")


def folded(keys: Mapping[Slot, Tensor], number: jax.Array) -> dict[Slot, Tensor]:
    """The bits of keys that are independent for each number."""
    return {slot: jax.random.key_data(jax.random.fold_in(checked_key(x), number)) for slot, x in keys.items()}


def checked_key(key: object) -> jax.Array:
    """The key that a program would draw from."""
    wrapped: jax.Array = jax.random.wrap_key_data(jax.numpy.asarray(key_data(key)), impl=KEY_IMPLEMENTATION)
    return wrapped
