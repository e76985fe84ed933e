import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32

BODY = "y = com.microsoft.MurmurHash3(x)"
WORDS = np.array(
    [["", "a", "bc", "def"], ["ghij", "klmno", "é图", "b"], ["a\0", "x" * 41, "de", "a"]], object
)
NUMBERS = [
    np.int32([[3, -1], [0, -(2**31)]]),
    np.uint32([3, 2**32 - 1]),
    np.int64([3, -1, -(2**31), 2**31 - 1]),
    np.uint64([3, 2**32 - 1]),
    f32([3, 0.0, -0.0, np.inf]),
]


@pytest.mark.parametrize("attributes", ["seed=0", "seed=-7, positive=0"])
@pytest.mark.parametrize(
    "x", [WORDS, WORDS[:0], np.array("one", object), *NUMBERS], ids=lambda x: x.dtype.name
)
def test_hashes(x, attributes):
    check(f"y = com.microsoft.MurmurHash3<{attributes}>(x)", {"x": x})


@pytest.mark.parametrize("x", NUMBERS, ids=lambda x: x.dtype.name)
def test_constant_keys(x):
    check(BODY, {}, {"x": x})


@pytest.mark.parametrize("x", [np.int64([-3, 2**40 + 5]), np.uint64([2**63 + 9]), np.float64([0.1, -2])])
def test_keys_that_need_64_bits(x):
    check(BODY, {"x": x})


def test_narrow_keys_are_refused():
    with pytest.raises(onnx2jax.ShapeError, match="32 or 64 bits"):
        onnx2jax.load(build(BODY, {"x": np.int8([1])}))
