import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal

NAMES = ["Sum", "Prod", "Max", "Min", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp"]


def check_every_reduction(call, x, names=NAMES, constants=None, **options):
    body = " ".join(f"{name} = Reduce{name}{call}" for name in names)
    check(body, {"x": x}, constants, outputs=" ".join(names), **options)


@pytest.mark.parametrize("call", ["<axes=[-1, 0], keepdims=0>(x)", "<axes=[1]>(x)", "(x)"])
def test_axes_as_an_attribute(call):
    check_every_reduction(call, abs(normal(2, 3, 4)), opset=11)


def test_axes_as_an_input():
    check_every_reduction("<keepdims=0>(x, axes)", abs(normal(2, 3, 4)), constants={"axes": [2, 0]})


def test_integers():
    names = ["Sum", "Prod", "Max", "Min", "Mean", "SumSquare", "L1", "L2"]
    check_every_reduction("<axes=[1]>(x)", integers(-9, 9, 6, 3, dtype=np.int32), names, opset=11)


def test_no_axes_still_applies_the_elementwise_part():
    x = abs(normal(3))
    want = (x, x, x, x, x, x * x, x, x, np.log(x), x)
    check_every_reduction("<noop_with_empty_axes=1>(x)", x, want=want)


def test_no_elements():
    want = (0, 1, -np.inf, np.inf, np.nan, 0, 0, 0, -np.inf, -np.inf)
    check_every_reduction("<keepdims=0>(x)", normal(0), want=want)


def test_an_empty_run_time_list_of_axes_needs_no_read():
    inputs = {"x": f32([1, 2]), "axes": np.zeros(0, np.int64)}
    loaded = onnx2jax.load(build("y = ReduceSum(x, axes)", inputs))
    assert_close(jax.jit(loaded)(*inputs.values()), [3])


def test_half_floats_do_not_overflow_on_the_way():
    x = np.full(4, 30000, np.float16)
    check_every_reduction("<keepdims=0>(x)", x, ["Mean", "L2"], want=(30000, 60000))


def test_log_sum_exp_at_the_extremes():
    x = f32([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])
    want = [1000 + np.log(2), -np.inf, np.inf, np.nan]
    check("y = ReduceLogSumExp<axes=[1], keepdims=0>(x)", {"x": x}, opset=13, want=want)


@pytest.mark.parametrize(
    ("name", "x", "want"),
    [
        ("L2", [0, 0], [0, 0]),
        ("L2", [3, 4], [0.6, 0.8]),
        ("LogSumExp", [-np.inf, -np.inf], [0, 0]),
        ("LogSumExp", [-np.inf, 9, 9], [0, 0.5, 0.5]),
    ],
)
def test_gradients_are_finite(name, x, want):
    loaded = onnx2jax.load(build(f"y = Reduce{name}<keepdims=0>(x)", {"x": f32(x)}))
    assert_close(jax.grad(loaded)(f32(x)), want)


@pytest.mark.parametrize("name", ["ReduceMax", "ReduceMin", "ReduceProd"])
def test_reducing_a_shape_keeps_it_symbolic(name):
    loaded = check(f"s = Shape(x) n = {name}(s) y = ConstantOfShape(n)", {"x": normal(2, 3)})
    assert loaded.outputs[0].shape[0].symbols == {"x0", "x1"}


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("attributes", ["axis=-1", "axis=0, keepdims=0, select_last_index=1"])
def test_search_among_ties(name, attributes):
    check(f"y = {name}<{attributes}>(x)", {"x": integers(0, 2, 5, 6, dtype=np.float32)})


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
def test_running_totals(exclusive, reverse):
    call = f"<exclusive={exclusive}, reverse={reverse}>(x, axis)"
    x = f32([[2, 0, 3], [np.inf, 4, 5]])
    check(f"y = CumSum{call} z = CumProd{call}", {"x": x}, {"axis": -1}, outputs="y z", opset=26)


def test_cum_sum_of_half_floats_keeps_counting():
    x = np.ones(5000, np.float16)
    check("y = CumSum(x, axis)", {"x": x}, {"axis": 0}, want=np.arange(1, 5001).astype(np.float16))


def test_log_cum_sum_exp():
    x = f32([-np.inf, -np.inf, 1000, 1000, np.inf, np.inf, np.nan])
    want = [-np.inf, -np.inf, 1000, 1000 + np.log(2), np.inf, np.inf, np.nan]
    check("y = LogCumSumExp(x)", {"x": x}, opset=29, want=want)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize(
    "x", [f32([-0.0, 0, 1, -0.0, -1]), np.int32([0, -(2**31), 2**31 - 1, 0]), integers(0, 3, 5, 2)], ids=str
)
def test_top_k_breaks_ties_by_index(x, largest):
    check(f"y, i = TopK<axis=0, largest={largest}>(x, k)", {"x": x}, {"k": [3]}, outputs="y i")


@pytest.mark.parametrize(("largest", "want"), [(0, [1, 2]), (1, [np.nan, 2])])
def test_top_k_ranks_nan_highest(largest, want):
    check(f"y, i = TopK<largest={largest}>(x, k)", {"x": f32([2, np.nan, 1])}, {"k": [2]}, want=want)


def test_top_k_with_k_as_an_attribute_or_an_input():
    check("y, i = TopK<k=2>(x)", {"x": normal(3, 4)}, outputs="y i", opset=9)
    check("y, i = TopK(x, k)", {"x": normal(3, 4), "k": np.array([0])}, outputs="y i")


def test_top_k_of_too_few():
    with pytest.raises(onnx2jax.ShapeError, match="top 5 of 4"):
        onnx2jax.load(build("y, i = TopK(x, k)", {"x": normal(4)}, {"k": [5]}, symbolic=False))


def test_mean_of_no_integers():
    check("y = ReduceMean<axes=[0, 2]>(x)", {"x": integers(0, 9, 3, 4, 0)}, opset=13)


def test_an_axis_named_twice_counts_once():
    check_every_reduction("(x, axes)", abs(normal(2, 3, 4)), constants={"axes": [2, 0, -1]})
    check_every_reduction("<axes=[1, 1], keepdims=0>(x)", abs(normal(2, 3, 4)), opset=11)


def test_log_sum_exp_of_large_float16_values_is_finite():
    check("y = ReduceLogSumExp(x)", {"x": np.float16([1000, -500, 1000])}, want=np.float16([1000.5]))
