import itertools

import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import agree, load, parse, stages
from tests.models import assert_close, check, f32, normal

X = f32([0, 1, 2, 3, 4])
BOUNDS = [-(2**63), -7, -5, -1, 0, 2, 5, 7, 2**63 - 1]


def by_specification(x, start, end, step):
    start, end = (i + len(x) if i < 0 else i for i in (start, end))
    high = len(x) - (step < 0)
    return x[list(range(min(max(start, 0), high), min(max(end, -(step < 0)), high), step))]


@pytest.mark.parametrize("step", [1, 2, -1, -3, 2**63 - 1, -(2**63)])
def test_known_bounds_and_their_symbolic_sizes(step):
    pairs = list(itertools.product(BOUNDS, BOUNDS))
    names = [f"y{i}" for i in range(len(pairs))]
    body = " ".join(
        f"{y} = Slice(x, b{BOUNDS.index(s)}, b{BOUNDS.index(e)}, axes, steps)"
        for y, (s, e) in zip(names, pairs, strict=True)
    )
    constants = {f"b{i}": np.array([b]) for i, b in enumerate(BOUNDS)} | {"axes": [-1], "steps": [step]}
    want = tuple(by_specification(X, *pair, step) for pair in pairs)
    model = check(body, {"x": X}, constants, outputs=" ".join(names), want=want)
    for n, (spec, pair) in itertools.product(range(9), zip(model.outputs, pairs, strict=True)):
        (size,) = spec.shape
        size = size if isinstance(size, int) else size.evaluate({"x0": n})
        assert size == len(by_specification(np.arange(n), *pair, step))


def test_several_axes_and_opset_1():
    x = {"x": normal(3, 4, 5)}
    check("y = Slice(x, s, e, a, t)", x, {"s": [4, 1], "e": [0, 3], "a": [2, -3], "t": [-2, 1]})
    check("y = Slice<starts=[1, -3], ends=[100, -1], axes=[0, 2]>(x)", x, opset=9)


@pytest.mark.parametrize("step", [1, 2, -1, -2])
def test_bounds_from_run_time(step):
    model = load(f"""g (float[n] x, int32[1] s, int32[1] e) => (y)
        <int32[1] a = {{0}}, int32[1] t = {{{step}}}> {{
        y = Slice(x, s, e, a, t)
    }}""")
    for start, end in itertools.product([-(2**31), -7, -5, -1, 0, 2, 5, 2**31 - 1], repeat=2):
        assert_close(model(X, [start], [end]), by_specification(X, start, end, step))
    assert stages(model) <= 8  # one to find the length, and one for each length


def window(span, step=1):
    return f"""g (float[n] x, int64[1] s) => (y)
        <int64[1] d = {{{span}}}, int64[1] a = {{0}}, int64[1] t = {{{step}}}> {{
        e = Add(s, d) y = Slice(x, s, e, a, t)
    }}"""


@pytest.mark.parametrize(("span", "step"), [(2, 1), (3, 2), (-2, -1), (-1, 1), (0, 1), (9, 1)])
def test_a_direct_call_is_exact_where_a_window_leaves_the_axis(span, step):
    agree(window(span, step), *((X, np.array([start])) for start in range(-7, 7)), jit=False)


def test_a_traced_window():
    model = load(window(2))
    want = [[0, 1], [3, 4], [2, 3], [np.nan, np.nan]]
    assert_close(jax.vmap(model, (None, 0))(X, np.array([[0], [3], [-3], [4]])), want)
    assert_close(jax.jit(jax.grad(lambda x, s: model(x, s).sum()))(X, np.array([1])), [0, 1, 1, 0, 0])
    assert_close(model(X, [4]), [4])


def test_a_moving_window_of_strings():
    model = load(window(2).replace("float[n]", "string[n]"))
    words = np.array(["a", "b", "c"], object)
    assert [list(model(words, [start])) for start in (0, 2)] == [["a", "b"], ["c"]]


def test_an_end_before_the_start_is_not_taken_to_be_empty():
    with pytest.raises(onnx2jax.DynamicShapeError):
        jax.jit(load(window(-1)))(X, np.array([0]))
    text = """g (float[n] x) => (y)
        <int64 two = {2}, int64[1] zero = {0}, int64[1] one = {1}, bool yes = {1}> {
        y = Loop(two, yes) <body = b (int64 i, bool c) => (go, sum) {
            go = Identity(c) s = Unsqueeze(i, zero) e = Sub(s, one) w = Slice(x, s, e) sum = ReduceSum(w)
        }>
    }"""
    agree(text, (X,))


def test_a_step_of_zero():
    with pytest.raises(onnx2jax.InvalidModelError, match="step cannot be 0"):
        onnx2jax.load(parse(window(2, 0)))
