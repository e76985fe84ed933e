import pytest

from onnx2jax import core
from onnx2jax.rewrite import rewrite
from onnx2jax.runtime.variant import prepared_values
from tests.rewrite.graphs import graph_of, tensor, weight


@pytest.mark.parametrize(
    ("space", "channels", "growth"),
    [((64,), 64, 1), ((32, 32), 16, 1), ((16, 16), 64, 2)],
    ids=["one row", "direct", "winograd"],
)
def test_a_kernel_is_not_copied_again_for_its_gradients(space, channels, growth):
    rank = len(space)
    stored = weight("k", channels, channels, *(3,) * rank)
    kernel = core.transpose(stored, (*range(2, rank + 2), 1, 0))
    y = core.conv(tensor(1, *space, channels), kernel, (1,) * rank, (1,) * rank, [(1, 1)] * rank)
    kept = [p.value for p in prepared_values(rewrite(graph_of(y), "cpu"))]
    assert sum(x.size for x in kept if not isinstance(x.op, core.Weight)) == growth * stored.size
