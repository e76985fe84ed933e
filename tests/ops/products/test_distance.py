import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal
from tests.ops.ml.nodes import scratch_mb


@pytest.mark.parametrize("attributes", ["", '<metric="sqeuclidean">', '<metric="euclidean">'])
def test_metrics(attributes):
    check(f"y = com.microsoft.CDist{attributes}(a, b)", {"a": normal(3, 4)}, {"b": normal(5, 4)})


def test_near_rows_far_from_the_origin():
    a, b = f32([[1e4, 1e4]]), f32([[1e4, 1e4], [1e4 + 3, 1e4 + 4]])
    model = check('y = com.microsoft.CDist<metric="euclidean">(a, b)', {"a": a, "b": b}, want=[[0, 5]])
    assert_close(jax.grad(lambda a: model(a, b).sum())(a), [[-0.6, -0.8]])


def test_scratch_memory_does_not_grow_with_pairs_times_features():
    """The distances are 4 MB, and the differences in all features would be 1 GB."""
    model = onnx2jax.load(build("y = com.microsoft.CDist(a, b)", {"a": normal(3, 4), "b": normal(5, 4)}))
    for function in (model, jax.grad(lambda a, b: (model(a, b) ** 2).sum(), (0, 1))):
        assert scratch_mb(function, (1024, 256), (1024, 256)) <= 40


@pytest.mark.parametrize(
    ("attributes", "b", "message"),
    [
        ('<metric="cosine">', normal(5, 4), "metric is 'cosine'"),
        ("", normal(5, 1), r"must have shape \[5, 4\]"),
        ("", normal(4), "must have rank 2"),
        ("", normal(5, 4, dtype=np.float16), "one type"),
    ],
)
def test_refusals(attributes, b, message):
    body = f"y = com.microsoft.CDist{attributes}(a, b)"
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.load(build(body, {"a": normal(3, 4), "b": b}, symbolic=False))
