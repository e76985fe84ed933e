import pytest

import onnx2jax
from tests.models import build, check, integers, normal


def operands(shape, pairs):
    return {"x": normal(*shape), "cos": normal(9, pairs), "sin": normal(9, pairs), "at": integers(0, 9, 2, 3)}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize(("shape", "rotated"), [((2, 3, 16), 4), ((2, 2, 3, 8), 0)])
def test_symbolic_shapes(shape, rotated, interleaved):
    attributes = f"num_heads=2, interleaved={interleaved}, rotary_embedding_dim={rotated}"
    body = f"y = RotaryEmbedding<{attributes}>(x, cos, sin, at)"
    check(body, operands(shape, rotated // 2 or 4), opset=23)


def test_tables_of_the_wrong_width():
    inputs = operands((2, 2, 3, 8), 3)
    with pytest.raises(onnx2jax.ShapeError, match="every 2 of 8 channels"):
        onnx2jax.load(build("y = RotaryEmbedding(x, cos, sin, at)", inputs, opset=23))(**inputs)
