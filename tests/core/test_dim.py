import operator

import jax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnx2jax
from onnx2jax.core import ShapeError, Undecided, dim

a, b = dim.symbol("a"), dim.symbol("b")
POINTS = [{"a": m, "b": n} for m in (0, 1, 2, 3, 7, 64) for n in (0, 1, 2, 5, 64)]

# Each as it is applied to sizes, and to plain integers.
RULES = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dim.min_size, min),
    (dim.max_size, max),
]
DIVISIONS = [(operator.floordiv, operator.floordiv), (operator.mod, operator.mod)]
DIVISORS = st.sampled_from([2, 3, 4, -2, (RULES[0], "b", 1), (RULES[0], "a", 2)])
TREES = st.recursive(
    st.sampled_from(["a", "b"]) | st.integers(-4, 8),
    lambda inner: (
        st.tuples(st.sampled_from(RULES), inner, inner)
        | st.tuples(st.sampled_from(DIVISIONS), inner, DIVISORS)
    ),
    max_leaves=6,
)


def computed(tree, point=None):
    if isinstance(tree, tuple):
        return tree[0][point is not None](computed(tree[1], point), computed(tree[2], point))
    return (point or {"a": a, "b": b}).get(tree, tree)


@given(TREES, TREES)
def test_what_is_simplified_or_proved_holds_for_every_size(first, second):
    try:
        x, y = computed(first), computed(second)
        (low, high), at_most, same = dim.bounds(x), dim.at_most(x, y), dim.same_size(x, y)
    except Undecided:  # too large
        return
    for point in POINTS:
        m, n = computed(first, point), computed(second, point)
        assert m == (x if isinstance(x, int) else x.evaluate(point))
        assert low <= m <= high
        assert at_most in (None, m <= n)
        assert same in (None, m == n)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        ((a + 2 - 3) // 2 + 1, "(a + 1)//2"),
        (((a + 1) // 2 + 1) // 2, "(a + 3)//4"),
        (a * b * 6 // (2 * b), "3*a"),
        ((a + 1) * (a - 1) - a * a, "-1"),
        (dim.min_size(a, a + b), "a"),
        (dim.max_size(a // 2, a), "a"),
        (dim.broadcast_size(a, 3), "3"),
        (dim.broadcast_size(dim.broadcast_size(a, b), a), "broadcast(a, b)"),
    ],
)
def test_text(size, text):
    assert str(size) == text


@pytest.mark.parametrize("question", [lambda: a < b, lambda: a > 0, lambda: bool(a), lambda: range(a)])
def test_what_cannot_be_proved_is_not_guessed(question):
    with pytest.raises(Undecided) as caught:
        question()
    assert isinstance(caught.value, onnx2jax.Error)  # users hold Dims too


def test_evaluate():
    assert dim.broadcast_size(a, b).evaluate({"a": 1, "b": 0}) == 0
    with pytest.raises(ShapeError):
        dim.broadcast_size(a, b).evaluate({"a": 2, "b": 3})
    with pytest.raises(KeyError):
        (a + b).evaluate({"a": 1})
    (n,) = jax.export.symbolic_shape("n")
    assert dim.max_size(2 * a, 1).evaluate({"a": n}) == 2 * n
