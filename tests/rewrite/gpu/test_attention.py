import math
import re
from dataclasses import replace

import numpy as np
import pytest

import onnx2jax
from onnx2jax import core
from onnx2jax.rewrite.phases import rewrite
from onnx2jax.rewrite.target import GPU
from tests.models import build
from tests.rewrite.graphs import assert_equivalent, count, graph_of, tensor
from tests.targets import for_cuda


def attention(tokens):
    return graph_of(
        core.softmax(tensor(2, 4, tokens, 8) @ tensor(2, 4, 8, tokens), -1) @ tensor(2, 4, tokens, 8)
    )


@pytest.mark.parametrize(("tokens", "loops"), [(2048, 0), (32768, 1)])
def test_only_very_long_attention_is_blocked(tokens, loops):
    assert count(rewrite(attention(tokens), GPU), core.Scan) == loops


def test_its_blocks_equal_the_whole():
    rewritten = rewrite(graph := attention(24), replace(GPU, block_bytes=256))
    assert count(rewritten, core.Scan) == 1
    assert_equivalent(graph, rewritten)


SPELLED = """t = Transpose<perm=[0,1,3,2]>(k) s = MatMul(q, t) n = Shape<start=2, end=3>(q)
    square = Concat<axis=0>(n, n) all = Expand(least, square) above = Trilu(all, one) m = Add(s, above)
    f = Cast<to=1>(m) p = Softmax(f) h = CastLike(p, q) y = MatMul(h, k)"""


@pytest.mark.parametrize(
    ("declared", "dtype"), [("float32", None), ("float32", "bfloat16"), ("float16", None)]
)
@pytest.mark.parametrize(
    ("body", "key_heads"),
    [("y = Attention<is_causal=1>(q, k, k)", 2), ("y = Attention(q, k, k, mask)", 4), (SPELLED, 4)],
    ids=["causal and grouped", "masked", "spelled"],
)
def test_no_tensor_for_cuda_grows_faster_than_the_length(body, key_heads, declared, dtype):
    def inputs(tokens):
        shapes = {"q": (1, 4, tokens, 8), "k": (1, key_heads, tokens, 8), "mask": (1, 1, 1, tokens)}
        return {name: np.broadcast_to(np.zeros((), declared), shape) for name, shape in shapes.items()}

    constants = {"least": np.finfo(declared).min, "one": np.int64(1)}
    model = onnx2jax.load(build(body, inputs(2), constants, opset=23), dtype=dtype)
    shapes = re.findall(r"tensor<((?:\d+x)+)", for_cuda(model, inputs(2**17)))
    assert max(math.prod(map(int, shape.split("x")[:-1])) for shape in shapes) <= 512 * 2**17
