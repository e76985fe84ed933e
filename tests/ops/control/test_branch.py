import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import agree, load, program
from tests.models import assert_close, f32, normal

X = f32([1, 4, 9])


def branching(then, otherwise, *, before="", inputs="bool c, float[n] x", weights=""):
    return f"""g ({inputs}) => (y) {weights} {{
        {before}
        y = If(c) <then_branch = t () => (a) {{ {then} }}, else_branch = e () => (b) {{ {otherwise} }}>
    }}"""


def test_a_run_time_condition_is_one_program():
    model = agree(branching("a = Sqrt(x)", "b = Neg(x)"), (True, X), (False, X))
    assert "cond[" in program(model, True, X)
    assert_close(jax.vmap(model, (0, None))(np.array([True, False]), X), [[1, 2, 3], -X])


def test_the_branch_not_taken_puts_no_nan_in_the_gradient():
    model = load(branching("a = Sqrt(x)", "b = Neg(x)"))
    gradient = jax.grad(lambda x, c: model(c, x).sum())
    want = [0.5 / np.sqrt(X), -np.ones(3)]
    assert_close(jax.jit(gradient)(-X, False), want[1])
    assert_close(jax.vmap(gradient)(np.stack([X, -X]), np.array([True, False])), want)


def test_a_condition_on_shapes_expands_one_branch():
    text = branching(
        "a = Squeeze(x, zero)",
        "b = Identity(x)",
        inputs="float[n, 2] x",
        weights="<int64[1] zero = {0}, int64[1] one = {1}>",
        before="s = Shape<end=1>(x) c = Equal(s, one)",
    )
    model = agree(text, (normal(1, 2),), (normal(3, 2),))
    assert "cond[" not in program(model, normal(3, 2))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 2"), np.float32)
    with pytest.raises(onnx2jax.ShapeError, match="cannot be exported with symbolic sizes"):
        jax.export.export(jax.jit(model))(spec)


@pytest.mark.parametrize("other", ["b = Concat<axis=0>(x, x)", "b = ReduceSum<keepdims=0>(x)"])
def test_branches_that_differ_in_shape_read_the_condition(other):
    model = agree(branching("a = Abs(x)", other), (True, X), (False, X), (True, -X), jit=False)
    assert_close(jax.jit(lambda x: model(False, x))(X), model(False, X))
    with pytest.raises(onnx2jax.DynamicShapeError, match=r'node "y" \(If.*input "c"'):
        jax.jit(model)(True, X)


def test_an_invalid_branch_fails_only_when_it_is_taken():
    model = load(branching("a = Abs(x)", "b = Reshape(x, s)", weights="<int64[2] s = {2, 2}>"))
    assert_close(model(True, X), X)
    with pytest.raises(onnx2jax.ShapeError, match=r'node "b" \(Reshape'):
        model(False, X)
    assert_close(model(True, -X), X)


def test_a_branch_with_a_shape_from_data():
    text = branching("a = NonZero(x)", "d = Relu(x) b = NonZero(d)")
    agree(text, *((c, x) for x in (f32([1, 0, -1]), X) for c in (True, False)), jit=False)


def test_nested_branches_capture_from_every_level():
    inner = """u = Add(x, x) a = If(d) <
        then_branch = tt () => (p) { p = Mul(u, v) }, else_branch = te () => (q) { q = Sub(u, x) }>"""
    text = branching(inner, "b = Identity(v)", before="v = Exp(x)", inputs="bool c, bool[1] d, float[n] x")
    agree(text, *((c, [d] * np.ones(1, bool), X) for c in (True, False) for d in (True, False)))


def test_weights_inside_branches_are_params():
    model = load(
        branching(
            "w = Constant<value = float[3] {1, 2, 3}>() a = Mul(x, w)",
            "v = Constant<value = float[3] {4, 5, 6}>() e = Mul(v, v) b = Add(x, e)",
        )
    )
    gradient = jax.jit(jax.grad(lambda params, c: model.apply(params, c, X).sum()))
    for c, want in ((True, {"w": X, "v": [0, 0, 0]}), (False, {"w": [0, 0, 0], "v": [8, 10, 12]})):
        got = gradient(model.params, c)
        assert got.keys() == want.keys()
        for name in want:
            assert_close(got[name], want[name])


@pytest.mark.parametrize("work", ["Sqrt(w)", "Log(w)", "Div(one, w)", "Pow(w, half)"])
def test_work_on_params_in_the_branch_not_taken_puts_no_nan_in_their_gradient(work):
    text = branching(
        f"e = {work} a = Mul(x, e)",
        "b = Mul(x, w)",
        weights="<float[3] w = {0, 0, 0}, float one = {1}, float half = {0.5}>",
    )
    model = load(text, trainable=lambda name: name == "w")
    assert_close(jax.grad(lambda params: model.apply(params, False, X).sum())(model.params)["w"], X)


def test_sequences_from_branches():
    same = branching("a = SequenceConstruct(x, x)", "n = Neg(x) b = SequenceConstruct(n, x)")
    agree(same, (True, X), (False, X))
    agree(
        branching("a = SequenceConstruct(x, x)", "b = SequenceConstruct(x)"), (True, X), (False, X), jit=False
    )


def test_strings_in_branches():
    text = branching("a = Identity(x)", "b = Concat<axis=0>(x, x)", inputs="bool c, string[n] x")
    words = np.array(["a", "bc"], object)
    agree(text, (True, words), (False, words), jit=False)


def test_a_moving_window_in_a_branch():
    text = branching(
        "e = Add(s, two) a = Slice(x, s, e)",
        "b = Slice(x, zero, two)",
        inputs="bool c, float[n] x, int64[1] s",
        weights="<int64[1] zero = {0}, int64[1] two = {2}>",
    )
    agree(text, (True, X, np.array([1])), (False, X, np.array([2])))
    agree(text, (True, X, np.array([2])), (True, X, np.array([0])), jit=False)


def test_a_condition_must_be_one_boolean():
    with pytest.raises(onnx2jax.ShapeError, match="one boolean"):
        load(branching("a = Abs(x)", "b = Neg(x)", inputs="bool[2] c, float[n] x"))
