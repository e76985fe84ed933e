import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime.implied_sizes import implied_sizes
from tests.models import build, normal

INPUTS = {"x": normal(1, 1), "z": normal(1, 1), "flag": np.array(True)}
CONSTANTS = {"w": normal(6, 4), "v": normal(8, 4), "one": np.array(1)}


def branches(condition, first, second):
    sides = f"then_branch = a () => (p) {{ p = {first} }}, else_branch = b () => (q) {{ q = {second} }}"
    return f"y = If<{sides}>({condition})"


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("y = MatMul(x, w)", {"x1": 6}),
        ("both = Concat<axis=0>(x, z) y = MatMul(both, w)", {"x1": 6, "z1": 6}),
        ("twice = Concat<axis=1>(x, x) y = MatMul(twice, w)", {"x1": 3}),
        ("both = Concat<axis=1>(x, z) y = MatMul(both, w)", {}),
        ("h = MatMul(z, w) t = Concat<axis=1>(x, z) p = MatMul(t, v) y = Add(p, h)", {"x1": 2, "z1": 6}),
        ("y = Add(x, w)", {}),
        (branches("flag", "MatMul(x, w)", "MatMul(z, v)"), {"x1": 6, "z1": 8}),
        (branches("flag", "MatMul(x, w)", "MatMul(x, v)"), {}),
        ("n = Size(x) lone = Equal(n, one) " + branches("lone", "MatMul(x, w)", "Identity(x)"), {}),
    ],
)
def test_only_sizes_with_one_possible_value_are_implied(body, want):
    assert implied_sizes(onnx2jax.load(build(body, INPUTS, CONSTANTS))._program) == want
