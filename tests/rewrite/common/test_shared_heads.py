import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.core.dtypes import BFLOAT16
from onnx2jax.rewrite.common.shared_heads import share_heads
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.target import CPU, GPU
from tests.rewrite.graphs import assert_equivalent, checked, count, few_examples, graph_of, tensor


@pytest.mark.parametrize("transposed", [False, True])
@few_examples
@given(heads=st.integers(1, 3), group=st.integers(2, 3), queries=st.integers(1, 3))
def test_shared_heads_are_not_copied(transposed, heads, group, queries):
    keys = core.broadcast_to(tensor(2, heads, 1, 5, 4), (2, heads, group, 5, 4))
    keys = core.reshape(keys, (2, heads * group, 5, 4))
    q = tensor(2, heads * group, queries, 4 if transposed else 5)
    y = q @ (core.transpose(keys, (0, 1, 3, 2)) if transposed else keys)
    assert not count(checked(share_heads, y), core.Broadcast)


def test_tiled_heads_are_not_taken_for_repeated_ones():
    keys = core.reshape(core.broadcast_to(tensor(2, 1, 3, 5, 4), (2, 2, 3, 5, 4)), (2, 6, 5, 4))
    assert count(checked(share_heads, tensor(2, 6, 1, 5) @ keys), core.Broadcast) == 1


@pytest.mark.parametrize("target", [CPU, GPU])
@pytest.mark.parametrize("product_type", [None, BFLOAT16])
def test_attention_shares_its_heads_in_any_type(target, product_type):
    k, v = (
        core.reshape(core.broadcast_to(tensor(2, 2, 1, 9, 4), (2, 2, 3, 9, 4)), (2, 6, 9, 4)) for _ in "kv"
    )
    graph = graph_of(core.softmax(tensor(2, 6, 1, 4) @ core.transpose(k, (0, 1, 3, 2)), -1) @ v)
    rewritten = rewrite(graph, target, product_type=product_type)
    assert max(y.size for node in rewritten.nodes for y in node.outputs) < k.size
    if product_type is None:
        assert_equivalent(graph, rewritten)
