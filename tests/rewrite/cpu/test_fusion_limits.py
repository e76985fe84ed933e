import pytest

from onnx2jax import core
from onnx2jax.rewrite.cpu.fusion_limits import repeat_broadcasts, store_reduced
from tests.rewrite.graphs import checked, count, tensor


@pytest.mark.parametrize("used_whole", [True, False])
def test_a_sum_is_stored_if_it_is_reduced_and_used_whole(used_whole):
    total = tensor(3, 4) + tensor(3, 4)
    mean = core.reduce_mean(total, -1, keepdims=True)
    assert count(checked(store_reduced, total - mean if used_whole else mean), core.Barrier) == used_whole


@pytest.mark.parametrize(("rows", "broadcasts"), [(512, 2), (4, 1)])
def test_each_user_of_a_large_mask_gets_its_own_broadcast(rows, broadcasts):
    mask = core.broadcast_to(tensor(512), (rows, 512))
    rewritten = checked(repeat_broadcasts, (tensor(rows, 512) + mask) * mask)
    assert count(rewritten, core.Broadcast) == broadcasts
