import numpy as np
import pytest

from tests.models import check, integers, normal


@pytest.mark.parametrize("at", [np.array([4]), integers(0, 9, 2, 3)], ids=["offset", "each"])
@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((2, 3, 16), "interleaved=0, scale=2.0"),
        ((2, 3, 24), "num_heads=2, rotary_embedding_dim=8, interleaved=1"),
        ((2, 4, 3, 8), "is_packed_batching=0"),
    ],
)
def test_rotary_embedding(shape, attributes, at):
    body = f"y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cos, sin)"
    check(body, {"x": normal(*shape), "at": at}, {"cos": normal(9, 4), "sin": normal(9, 4)})
