import pytest

import onnx2jax
from tests.reader.samples import parsed


def outputs(text):
    return [str(y) for y in onnx2jax.load(parsed(text)).outputs]


@pytest.mark.parametrize("free", ["?", "-1", '"?"', '"None"'])
def test_each_unnamed_axis_is_a_size_of_its_own(free):
    assert outputs(f"g (float[{free}, {free}] x) => (y) {{ y = Transpose(x) }}") == [
        "y: float32[x_dim1, x_dim0]"
    ]


def test_an_invented_symbol_never_takes_a_declared_name():
    assert outputs("g (float[?, x_dim0] x) => (y) { y = Relu(x) }") == ["y: float32[x_dim0_2, x_dim0]"]


def test_an_unknown_rank_leaves_the_dtype_known():
    assert outputs("g (float[] x) => (y) { y = IsNaN(x) }") == ["y: bool[...]"]


def test_an_open_loop_takes_its_types_from_its_body():
    text = """g (float[] x, int64 n) => (y) {
        y = Loop(n, , x) <body = b (int64 i, bool c, float[] s) => (bool c, float[] s, int64 i) {}> }"""
    assert outputs(text) == ["y: float32[...]"]
