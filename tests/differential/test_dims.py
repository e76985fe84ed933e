"""`Dim` arithmetic against integer arithmetic."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from onnx2jax.core import ShapeError, Undecided, dim

_NAMES = ("a", "b", "c")
_POINTS = [
    dict(zip(_NAMES, values, strict=True))
    for values in (
        *itertools.product((0, 1, 2, 7), repeat=3),
        (3, 4, 5),
        (12, 6, 3),
        (5, 64, 31),
        (1001, 97, 8),
    )
]


def _broadcast(*sizes):
    (size,) = set(sizes) - {1} or {1}
    return size


def _broadcast_dims(a, b):
    return dim.broadcast_size(dim.max_size(a, 0), dim.max_size(b, 0))


# For sizes, and for ints.
_OPERATIONS = {
    "+": (operator.add,) * 2,
    "-": (operator.sub,) * 2,
    "*": (operator.mul,) * 2,
    "//": (operator.floordiv,) * 2,
    "%": (operator.mod,) * 2,
    "min": (dim.min_size, min),
    "max": (dim.max_size, max),
    "broadcast": (_broadcast_dims, lambda a, b: _broadcast(max(a, 0), max(b, 0))),
}


def _expression(rng, depth):
    if depth == 0 or rng.random() < 0.1:
        return rng.choice(_NAMES) if rng.random() < 0.7 else rng.randint(-4, 9)
    right = rng.randint(-4, 9) if rng.random() < 0.4 else _expression(rng, rng.randrange(depth))
    operands = [_expression(rng, depth - 1), right][:: rng.choice((1, 1, -1))]
    return rng.choice([*_OPERATIONS, "+", "-", "//"]), *operands


def _computed(expression, symbols, side):
    """None where it is undefined, as after a division by zero."""
    if not isinstance(expression, tuple):
        return symbols.get(expression, expression)
    name, *operands = expression
    operands = [_computed(x, symbols, side) for x in operands]
    try:
        return None if None in operands else _OPERATIONS[name][side](*operands)
    except (ZeroDivisionError, ValueError, ShapeError):
        return None


def _size_and_values(expression):
    size = _computed(expression, {name: dim.symbol(name) for name in _NAMES}, 0)
    return size, [_computed(expression, point, 1) for point in _POINTS]


def _assert_reads_as(size, values):
    (low, high), text = dim.bounds(size), compile(str(size), "size", "eval")
    for point, value in zip(_POINTS, values, strict=True):
        if value is not None:
            assert (size if isinstance(size, int) else size.evaluate(point)) == value, (size, point)
            assert eval(text, {"broadcast": _broadcast, **point}) == value, (size, point)
            assert low <= value <= high, (size, point)


def _assert_compares_soundly(a, b, pairs):
    for ask, truth in ((dim.at_most, operator.le), (dim.same_size, operator.eq)):
        if (answer := ask(a, b)) is not None:
            assert all(truth(*pair) == answer for pair in pairs if None not in pair), (ask.__name__, a, b)


@settings(max_examples=settings().max_examples * 4)
@given(rng=st.randoms(use_true_random=True))
def test_dims_behave_as_the_integers_they_stand_for(tally, rng):
    """The second expression often contains the first, since only related sizes can be compared."""
    first = _expression(rng, rng.randint(1, 4))
    second = rng.choice(list(_OPERATIONS)), rng.choice([first, rng.choice(_NAMES)]), _expression(rng, 1)
    try:
        (a, a_values), (b, b_values) = map(_size_and_values, (first, second))
        for size, values in ((a, a_values), (b, b_values)):
            if size is None:
                assert set(values) == {None}
                return
            _assert_reads_as(size, values)
        _assert_compares_soundly(a, b, list(zip(a_values, b_values, strict=True)))
    except Undecided:  # the expression is past the limit on its size
        tally["Dim cases too large to compare"] += 1
        return
    tally["Dim cases compared"] += 1
