"""Inputs that several recipes use."""

from typing import TypeAlias

import numpy as np
from numpy.random import Generator

from onnx2jax.core.dtypes import Array

Feeds: TypeAlias = dict[str, Array]


def normal(rng: Generator, *shape: int) -> Array:
    return rng.standard_normal(shape, dtype=np.float32)


def tokens(rng: Generator, batch: int, length: int) -> Feeds:
    """Random token ids with their attention mask. All rows but the first end in padding."""
    mask = np.ones((batch, length), np.int64)
    mask[1:, length * 3 // 4 :] = 0
    return {"input_ids": rng.integers(1000, 20000, (batch, length)), "attention_mask": mask}
