import pytest

import onnx2jax
from tests.models import build, check


@pytest.mark.parametrize(
    "attribute",
    [
        "value_float = 1.5",
        "value_floats = [1.5, 2.0]",
        "value_int = -3",
        "value_ints = [1, 2]",
        'value_string = "a"',
        'value_strings = ["a", "bc"]',
        "value = int8[2] {1, -2}",
    ],
)
def test_each_form(attribute):
    check(f"c = Constant<{attribute}>() y = Identity(c)", {})


def test_two_values():
    with pytest.raises(onnx2jax.InvalidModelError, match="exactly one value"):
        onnx2jax.load(build("y = Constant<value_int = 1, value_float = 1.0>()", {}))
