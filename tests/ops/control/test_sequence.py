import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import agree, assert_same
from tests.models import normal

RAGGED = [normal(2), normal(3), normal(1)]


def test_positions_from_run_time():
    text = """g (seq(float[n]) s, float[m] x, int64 p) => (at, more, fewer, last, count) {
        at = SequenceAt(s, p) more = SequenceInsert(s, x, p) fewer = SequenceErase(s, p)
        last = SequenceErase(s) count = SequenceLength(more)
    }"""
    model = agree(text, *((RAGGED, normal(4), p) for p in (0, 2, -1, -3)), jit=False)
    with pytest.raises(onnx2jax.ShapeError, match="position 3 is out of range"):
        model(RAGGED, normal(4), 3)
    with pytest.raises(onnx2jax.InputError, match="pass a list"):
        model(normal(3), normal(4), 0)


def test_items_of_one_shape_take_a_traced_position():
    items = [normal(2), normal(2), normal(2)]
    model = agree("g (seq(float[n]) s, int64 p) => (y) { y = SequenceAt(s, p) }", (items, 1), (items, -1))
    assert_same(jax.grad(lambda s: model(s, 1).sum())(items), [np.zeros(2), np.ones(2), np.zeros(2)])


@pytest.mark.parametrize(
    "split",
    [
        "(x)",
        "<axis=1, keepdims=0>(x)",
        "<axis=1, keepdims=0>(x, one)",
        "<axis=-1>(x, two)",
        "<axis=1, keepdims=0>(x, each)",
    ],
)
def test_split(split):
    text = f"""g (float[a, b] x) => (y) <int64 one = {{1}}, int64 two = {{2}}, int64[3] each = {{1, 0, 4}}> {{
        y = SplitToSequence{split}
    }}"""
    agree(text, (normal(2, 5),))


@pytest.mark.parametrize("keepdims", [0, 1])
@pytest.mark.parametrize(("axis", "new_axis"), [(0, 0), (-1, 0), (1, 1), (-1, 1)])
def test_concatenate(axis, new_axis, keepdims):
    text = f"""g (float[a, b, c] x) => (y) {{
        s = SplitToSequence<axis=1, keepdims={keepdims}>(x)
        y = ConcatFromSequence<axis={axis}, new_axis={new_axis}>(s)
    }}"""
    agree(text, (normal(2, 3, 4),))


def test_map():
    text = """g (seq(float[n]) s, seq(float[n]) t, float[1] x) => (y, z) {
        y, z = SequenceMap(s, t, x) <
          body = b (float[n] p, float[n] q, float[1] r) => (float[n] u, int64[1] v) {
            m = Mul(p, q) u = Add(m, r) v = Shape(p)
        }>
    }"""
    model = agree(text, (RAGGED, RAGGED, normal(1)))
    assert model([], [], normal(1)) == ([], [])
    with pytest.raises(onnx2jax.ShapeError, match="one length"):
        model(RAGGED, RAGGED[:2], normal(1))
