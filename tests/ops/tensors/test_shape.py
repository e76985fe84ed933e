import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, f32, normal


def shape_of(loaded):
    return [str(size) for size in loaded.outputs[0].shape]


@pytest.mark.parametrize("attributes", ["start=1", "start=-9, end=-1", "start=2, end=1", "end=7"])
def test_shape_clamps_its_range(attributes):
    check(f"y = Shape<{attributes}>(x)", {"x": normal(2, 3, 4)})


def test_size():
    check("y = Size(x)", {"x": normal(2, 3)})


def test_shape_arithmetic_gives_exact_sizes():
    body = "s = Shape(x) n = Gather(s, first) t = Concat<axis=0>(n, rest) y = Reshape(x, t)"
    loaded = check(body, {"x": normal(2, 3, 4)}, {"first": [0], "rest": [-1]})
    assert shape_of(loaded) == ["x0", "x1*x2"]


def test_expand_after_replacing_minus_one():
    body = """s = Shape(z) t = Concat<axis=0>(s, keep) e = Equal(t, keep) u = Where(e, one, t)
              y = Expand(x, u)"""
    loaded = check(body, {"z": normal(5)}, {"x": normal(1, 3), "keep": [-1], "one": [1]})
    assert shape_of(loaded) == ["z0", "3"]


@pytest.mark.parametrize("operator", ["Reshape", "Expand"])
def test_a_run_time_shape_keeps_the_rank_and_the_known_sizes(operator):
    body = f"t = Concat<axis=0>(n, three) y = {operator}(x, t)"
    loaded = check(body, {"x": normal(2, 3), "n": np.array([2])}, {"three": [3]}, symbolic=False)
    assert shape_of(loaded)[1:] == ["3"]


def test_reshape_copies_zeros_unless_allowed():
    check("y = Reshape(x, s)", {"x": normal(2, 3, 4)}, {"s": [0, -1, 2]})
    check("y = Reshape<allowzero=1>(x, s)", {"x": normal(2, 0)}, {"s": [0, 5]})


def test_reshape_of_an_empty_batch_agrees_with_its_signature():
    check("y = Reshape(x, s)", {"x": normal(0, 3, 4)}, {"s": [0, -1]}, want=np.zeros((0, 12)))


@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 4), -1), ((2, 3), 2), ((), 0), ((2, 0, 3), 1)])
def test_flatten(shape, axis):
    want = np.ones((np.prod(shape[:axis], dtype=int), np.prod(shape[axis:], dtype=int)))
    check(f"y = Flatten<axis={axis}>(x)", {"x": np.ones(shape, np.float32)}, want=want)


def test_squeeze_without_axes_looks_at_the_real_sizes():
    loaded = check("y = Squeeze(x)", {"x": normal(1, 3, 1)})
    assert loaded(normal(2, 1, 4)).shape == (2, 4)


def test_squeeze_with_an_empty_list_of_axes_does_nothing():
    x = normal(1, 3)
    check("y = Squeeze(x, a)", {"x": x}, {"a": np.zeros(0, np.int64)}, want=x)


def test_axes_as_attributes():
    check("u = Unsqueeze<axes=[-1, 0]>(x) y = Squeeze<axes=[2]>(u)", {"x": normal(2, 1)}, opset=11)


def test_opset_1():
    x = normal(2, 6)
    check("y = Reshape<shape=[0, 3, -1]>(x)", {"x": x}, opset=1, want=x.reshape(2, 3, 2))
    check("y = Concat(x, x)", {"x": x}, opset=1, want=np.hstack([x, x]))
    check("y = Tile(x, n, a)", {"x": x}, {"n": f32(3), "a": f32(0)}, opset=1, want=np.tile(x, (3, 1)))
    check("y, z = Split<axis=1>(x, s)", {"x": x}, {"s": f32([2, 4])}, opset=1, want=x[:, :2])


@pytest.mark.parametrize(
    ("call", "opset"),
    [("<split=[1, 0, 5]>(x)", 11), ("(x)", 11), ("(x)", 13), ("(x, s)", 13), ("<num_outputs=3>(x)", 18)],
)
def test_split(call, opset):
    check(f"a, b, c = Split{call}", {"x": normal(6, 2)}, {"s": [3, 2, 1]}, outputs="a b c", opset=opset)


def test_split_leaves_a_smaller_last_part():
    loaded = check("a, b = Split<num_outputs=2, axis=-1>(x)", {"x": normal(2, 7)}, outputs="a b")
    assert shape_of(loaded) == ["x0", "(x1 + 1)//2"]


@pytest.mark.parametrize("repeats", [[2, 1, 3], [1, 1, 1], [0, 2, 1]])
def test_tile(repeats):
    check("y = Tile(x, r)", {"x": normal(2, 3, 1)}, {"r": repeats})


def test_expand_broadcasts_both_ways():
    check("y = Expand(x, s)", {"x": normal(3, 1)}, {"s": [2, 1, 4]})


@pytest.mark.parametrize(
    ("body", "operand", "message"),
    [
        ("y = Reshape(x, c)", [4, -1], "numbers of elements differ"),
        ("y = Reshape(x, c)", [-1, -1], "ambiguous"),
        ("y = Reshape(x, c)", [2, 3, 0], "does not exist"),
        ("y = Reshape(x, c)", [-2, -3], "not a possible shape"),
        ("y = Squeeze(x, c)", [0], "not 1"),
        ("y = Unsqueeze(x, c)", [1, 1], "twice"),
        ("y = Expand(x, c)", [2, 2], "cannot broadcast"),
        ("y = Tile(x, c)", [2], "each axis"),
        ("y, z = Split(x, c)", [3, -1], "cannot split"),
        ("y, z = Split(x, c)", [1, 2], "cannot split"),
        ("y = Flatten<axis=3>(x)", [0], "cannot flatten"),
        ("y = Transpose<perm=[1]>(x)", [0], "permutation"),
    ],
)
def test_operands_that_do_not_fit(body, operand, message):
    with pytest.raises(onnx2jax.ShapeError, match=message):
        onnx2jax.load(build(body, {"x": normal(2, 3)}, {"c": operand}, symbolic=False))
