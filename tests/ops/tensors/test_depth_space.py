import pytest

import onnx2jax
from tests.models import build, check, normal


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_depth_to_space_and_back(mode):
    x, attributes = normal(2, 18, 2, 4), f'blocksize=3, mode="{mode}"'
    check(f"y = DepthToSpace<{attributes}>(x)", {"x": x})
    check(f"s = DepthToSpace<{attributes}>(x) y = SpaceToDepth<{attributes}>(s)", {"x": x}, opset=28, want=x)


def test_blocks_must_divide_the_image():
    with pytest.raises(onnx2jax.ShapeError, match="multiple of 2"):
        onnx2jax.load(build("y = SpaceToDepth<blocksize=2>(x)", {"x": normal(1, 1, 3, 4)}, symbolic=False))


def test_col2im_adds_overlaps_and_drops_padding():
    body = "y = Col2Im<strides=[2,1], dilations=[1,2], pads=[1,2,0,1]>(x, s, k)"
    check(body, {"x": normal(2, 12, 14)}, {"s": [5, 6], "k": [3, 2]})
