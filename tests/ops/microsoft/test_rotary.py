import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, integers, normal
from tests.padded import check_padded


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


@pytest.mark.parametrize("is_weight", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 32), (2, 2, 3, 16)])
def test_a_table_for_the_whole_head_with_a_partial_rotation(shape, is_weight):
    body = "y = com.microsoft.RotaryEmbedding<num_heads=2, rotary_embedding_dim=6>(x, at, cos, sin)"
    inputs = {"x": normal(*shape), "at": integers(0, 9, 2, 3)}
    tables = {"cos": normal(9, 8), "sin": normal(9, 8)}
    check(body, *((inputs, tables) if is_weight else (inputs | tables,)))
    with pytest.raises(onnx2jax.ShapeError, match="a column for every 2 of 6"):
        check(body, inputs, {"cos": normal(9, 5), "sin": normal(9, 5)})


def multimodal(attributes, shape):
    node = f"y = com.microsoft.MRotaryEmbedding<{attributes}>(x, ids, cos, sin)"
    inputs = {"x": normal(*shape), "ids": integers(0, 9, 3, shape[0], shape[-2])}
    return node, inputs, {"cos": normal(9, 8), "sin": normal(9, 8)}


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [
        ("mrope_section=[2, 3, 3], num_heads=2", (2, 5, 32)),
        ("mrope_section=[5, 2, 1], mrope_layout=1, interleaved=1", (2, 3, 5, 16)),
        ("mrope_section=[0, 4, 4], mrope_layout=1, is_packed_batching=1, num_heads=1", (1, 5, 16)),
        ("mrope_section=[3, 0, 5], num_heads=2, rotary_embedding_dim=16, scale=1.5", (2, 1, 40)),
    ],
)
def test_three_positions(attributes, shape):
    check(*multimodal(attributes, shape))


def test_three_padded_positions():
    node, inputs, tables = multimodal("mrope_section=[2, 3, 3], num_heads=2", (2, 5, 32))
    check_padded(build(node, inputs, tables), inputs, {"x": {0: 3, 1: 8}, "ids": {1: 3, 2: 8}})


def test_sections_must_cover_the_tables():
    with pytest.raises(onnx2jax.ShapeError, match="must sum to the columns"):
        onnx2jax.load(build(*multimodal("mrope_section=[2, 3, 2]", (1, 2, 5, 16))))
