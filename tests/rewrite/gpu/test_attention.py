from dataclasses import replace

import pytest

from onnx2jax import core
from onnx2jax.rewrite import rewrite
from onnx2jax.rewrite.target import GPU
from tests.rewrite.graphs import assert_equivalent, count, graph_of, tensor


def attention(tokens):
    return graph_of(
        core.softmax(tensor(2, 4, tokens, 8) @ tensor(2, 4, 8, tokens), -1) @ tensor(2, 4, tokens, 8)
    )


@pytest.mark.parametrize(("tokens", "loops"), [(2048, 0), (32768, 1)])
def test_only_very_long_attention_is_blocked(tokens, loops):
    assert count(rewrite(attention(tokens), GPU), core.Scan) == loops


def test_its_blocks_equal_the_whole():
    rewritten = rewrite(graph := attention(24), replace(GPU, block_bytes=256))
    assert count(rewritten, core.Scan) == 1
    assert_equivalent(graph, rewritten)
