from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onnx2jax import core
from onnx2jax.rewrite import attention
from onnx2jax.rewrite.late_division import divide_late
from onnx2jax.rewrite.shared_heads import share_heads
from tests.rewrite.graphs import checked, count, few_examples, tensor


def small_blocks(size):
    return mock.patch.multiple(attention, _BLOCK=size, _WORTHWHILE=1, _MIN_QUERIES=1)


@few_examples
@given(
    heads=st.lists(st.integers(1, 3), max_size=3),
    queries=st.integers(1, 7),
    block=st.integers(1, 200),
    data=st.data(),
)
def test_blocks_equal_the_whole(heads, queries, block, data):
    scores = tensor(*heads, queries, 4) @ tensor(*heads, 4, 5)
    mask = tensor(*(data.draw(st.sampled_from([1, size])) for size in scores.shape[:-1]), 5)
    y = core.softmax(core.tanh(scores / 2) + mask, -1) @ tensor(*heads, 5, 3)
    with small_blocks(block):
        rewritten = checked(attention.block_attention, y)
    assert count(rewritten, core.Scan) == (
        set(heads) != {1}
    )  # 1s alone are reshaped away between the products


def test_grouped_heads_are_blocked_and_the_batch_stays_whole():
    batch = ([0, 1], [0, 1])
    scores = core.dot(tensor(4, 2, 3, 6, 4), tensor(4, 2, 5, 4), ([4], [3]), batch)
    with small_blocks(80):
        rewritten = checked(
            attention.block_attention,
            core.dot(core.softmax(scores, -1), tensor(4, 2, 5, 3), ([4], [2]), batch),
        )
    (scan,) = (node.op for node in rewritten.nodes if isinstance(node.op, core.Scan))
    assert scan.body.outputs[0].shape == (4, 1, 1, 3, 3)


def test_probabilities_that_are_an_output_are_not_blocked():
    probabilities = core.softmax(tensor(2, 6, 4) @ tensor(2, 4, 5), -1)
    with small_blocks(10):
        assert not count(
            checked(attention.block_attention, probabilities @ tensor(2, 5, 3), probabilities), core.Scan
        )


@few_examples
@given(heads=st.lists(st.integers(2, 3), max_size=2), keys=st.integers(2, 8), width=st.integers(1, 8))
def test_dividing_late_equals_the_softmax(heads, keys, width):
    y = core.softmax(tensor(*heads, 3, keys) * 3, -1) @ tensor(*heads, keys, width)
    assert count(checked(divide_late, y), core.Softmax) == (keys <= width)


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
