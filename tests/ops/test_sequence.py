import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import agree, assert_same, load
from tests.models import assert_close, normal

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


def test_an_optional_input():
    model = load("""g (optional(float[n]) o, float[n] x) => (y, optional(float[n]) same) {
        has = OptionalHasElement(o) same = Identity(o)
        y = If(has) <
            then_branch = t () => (a) { v = OptionalGetElement(o) a = Add(v, x) },
            else_branch = e () => (b) { b = Identity(x) }>
    }""")
    o, x = normal(2), normal(2)
    assert [spec.kind for spec in (*model.inputs, *model.outputs)] == [
        "optional",
        "tensor",
        "tensor",
        "optional",
    ]
    for call in (model, jax.jit(model)):
        assert_same(call(o, x), (o + x, o))
        assert_same(call(None, x), (x, None))
    assert_same(model(x=x), (x, None))


def test_an_optional_sequence():
    model = load("""g (optional(seq(float[n])) o) => (y, again) {
        s = OptionalGetElement(o) y = ConcatFromSequence<axis=0>(s) again = Optional(s)
    }""")
    assert_same(model(RAGGED), (np.concatenate(RAGGED), RAGGED))
    with pytest.raises(onnx2jax.ShapeError, match="the optional is empty"):
        model(None)


FUNCTIONS = """
    g (float[n] x) => (given, default, nested) {
        given = local.Leak<slope = 0.25>(x) default = local.Leak(x) nested = local.Twice<both = 0.1>(x)
    }
    <domain: "local", opset_import: ["" : 21]>
    Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    <domain: "local", opset_import: ["" : 21, "local" : 1]>
    Twice <both> (x) => (y) {
        two = Constant<value_int = 2>()
        y = Loop(two, "", x) <body = b (int64 i, bool c, s) => (go, next) {
            go = Identity(c) next = local.Leak<slope: float = @both>(s)
        }>
    }
"""


def test_functions_with_references_and_defaults_inside_a_loop():
    x = -abs(normal(3))
    assert_same(jax.jit(load(FUNCTIONS))(x), (0.25 * x, 0.5 * x, 0.01 * x))


def test_overloads_and_a_stream_for_each_call():
    model = load("""
        g (float[n] x) => (a, b, c) { a = local.F:neg(x) b = local.F:noise(x) c = local.F:noise(x) }
        <domain: "local", overload: "neg", opset_import: ["" : 21]> F (x) => (y) { y = Neg(x) }
        <domain: "local", overload: "noise", opset_import: ["" : 21]> F (x) => (y) { y = RandomNormalLike(x) }
    """)
    a, b, c = model(RAGGED[1], rng_key=jax.random.key(0))
    assert_close(a, -RAGGED[1])
    assert len(np.unique([b, c])) == 6
