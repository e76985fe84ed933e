import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, normal


@pytest.mark.parametrize("attributes", ["", '<metric="sqeuclidean">', '<metric="euclidean">'])
def test_metrics(attributes):
    check(f"y = com.microsoft.CDist{attributes}(a, b)", {"a": normal(3, 4)}, {"b": normal(5, 4)})


def test_near_rows_far_from_the_origin():
    a, b = f32([[1e4, 1e4]]), f32([[1e4, 1e4], [1e4 + 3, 1e4 + 4]])
    model = check('y = com.microsoft.CDist<metric="euclidean">(a, b)', {"a": a, "b": b}, want=[[0, 5]])
    assert_close(jax.grad(lambda a: model(a, b).sum())(a), [[-0.6, -0.8]])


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
