import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, integers, normal


@pytest.mark.parametrize("as_input", [False, True])
@pytest.mark.parametrize(
    "i", [np.int64(-1), np.int32([[1]]), integers(-3, 3, 2, 2), integers(0, 1, 0)], ids=str
)
def test_gather(i, as_input):
    inputs = {"x": normal(2, 3, 4)}
    check(
        "y = Gather<axis=-2>(x, i)", inputs | {"i": i} if as_input else inputs, {} if as_input else {"i": i}
    )


def test_gather_at_a_symbolic_position():
    check("n = Size(z) i = Sub(n, two) y = Gather(x, i)", {"x": normal(4), "z": normal(1)}, {"two": 2})


def test_gather_adds_the_gradients_of_repeats():
    loaded = onnx2jax.load(build("y = Gather(x, i)", {"x": normal(3)}, {"i": [0, -1, 2]}))
    assert_close(jax.grad(lambda x: loaded(x).sum())(normal(3)), [1, 0, 2])


@pytest.mark.parametrize(("axis", "shape"), [(0, (5, 2, 4)), (1, (2, 1, 3)), (-1, (1, 3, 6))])
def test_gather_elements_from_a_corner(axis, shape):
    check(f"y = GatherElements<axis={axis}>(x, i)", {"x": normal(2, 3, 4), "i": integers(-2, 2, *shape)})


@pytest.mark.parametrize(("batch", "shape"), [(0, (3,)), (0, (5, 2)), (1, (2, 5, 2)), (2, (2, 3, 1))])
def test_gather_nd(batch, shape):
    check(f"y = GatherND<batch_dims={batch}>(x, i)", {"x": normal(2, 3, 4)}, {"i": integers(-2, 2, *shape)})


@pytest.mark.parametrize("batch", [0, 1])
def test_reverse_sequence(batch):
    body = f"y = ReverseSequence<batch_axis={batch}, time_axis={1 - batch}>(x, n)"
    check(body, {"x": normal(4, 4, 2), "n": np.array([0, 1, 3, 4])})


@pytest.mark.parametrize(
    ("name", "i", "message"),
    [
        ("Gather", [2], "index 2 is out of range"),
        ("GatherElements", [0], "do not fit"),
        ("GatherElements", [[0, 0, 0, 0]], "do not fit"),
        ("GatherND", [0, 0, 0], "cannot index"),
        ("ReverseSequence", [1, 1], "must have shape"),
    ],
)
def test_indices_that_do_not_fit(name, i, message):
    with pytest.raises(onnx2jax.ShapeError, match=message):
        onnx2jax.load(build(f"y = {name}(x, i)", {"x": normal(2, 3)}, {"i": i}, symbolic=False))


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("axis", "given", "expanded"),
    [
        (1, (2, 5, 1), (2, 5, 4)),
        (0, (5, 1, 1), (5, 3, 4)),
        (1, (5, 1), (2, 5, 3)),
        (0, (1, 3, 1), (2, 3, 4)),
        (2, (1,), (2, 3, 4)),
    ],
)
def test_elements_at_expanded_indices(axis, given, expanded, symbolic):
    text = f"e = Expand(i, shape) y = GatherElements<axis={axis}>(x, e)"
    inputs = {"x": normal(2, 3, 4), "i": integers(-2, 2, *given)}
    check(text, inputs, {"shape": np.array(expanded)}, symbolic=symbolic)
