import numpy as np
import pytest

import onnx2jax
from onnx2jax.ops.quantization.gguf import FORMATS
from tests.models import build, integers, reference


def model_of(name, shape, x):
    return build(
        f'y = DequantizePacked<format="{name}", shape={shape}>(x)', {"x": x}, opset=29, symbolic=False
    )


@pytest.mark.parametrize("name", FORMATS)
def test_random_blocks(name):
    x = integers(0, 256, 16 * sum(FORMATS[name].fields), dtype=np.uint8)
    model = model_of(name, [8, 2 * FORMATS[name].elements], x)
    with np.errstate(all="ignore"):
        (want,) = reference(model, {"x": x})
    subnormal = 128 * np.finfo(np.float32).tiny  # XLA takes such a scale for 0
    np.testing.assert_allclose(onnx2jax.load(model)(x), want, rtol=0, atol=subnormal)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("gguf:q9_9", [32], "format is 'gguf:q9_9'"),
        ("gguf:q4_0", [2, 16], "multiple of 32"),
        ("gguf:q4_0", [64], r"must have shape \[36\]"),
    ],
)
def test_errors(name, shape, message):
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.load(model_of(name, shape, np.zeros(18, np.uint8)))
