import jax
import numpy as np
import pytest
from jax.experimental import checkify

import onnx2jax
from tests.graphs import agree, assert_same, load
from tests.models import assert_close, f32

X = f32([1, 3, 2, 5, 4])
LEAST = np.iinfo(np.int32).min
INSIDE, OUTSIDE = np.array([1]), np.array([4])

WINDOW = "e = Add(s, two) w = Slice(x, s, e)"
PLACES = {
    "graph": WINDOW,
    "branch": f"""go = GreaterOrEqual(s, zero) out = If(go) <
        then_branch = a () => (w) {{ {WINDOW} }}, else_branch = b () => (v) {{ v = Slice(x, zero, two) }}>""",
    "loop": """out = Loop(trips, yes) <body = b (int64 i, bool c) => (go, w) {
        go = Identity(c) a = Add(s, i) e = Add(a, two) w = Slice(x, a, e) }>""",
    "scan": """starts = Unsqueeze(s, zero) out = Scan(starts) <num_scan_inputs = 1, body = b (a) => (w) {
        e = Add(a, two) w = Slice(x, a, e) }>""",
}


def graph(body, outputs="y", inputs=""):
    return f"""g (float[n] x, int64[1] s {inputs}) => ({outputs})
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64 trips = {{2}}, bool yes = {{1}}> {{ {body} }}"""


@pytest.mark.parametrize("place", PLACES)
def test_outputs_that_a_nan_would_not_reach(place):
    w = "w" if place == "graph" else "out"
    body = f"""{PLACES[place]} best = ArgMax<axis=-1>({w}) size = Size({w}) other = IsNaN(x)
        same = Equal({w}, {w}) ones = Cast<to=1>(same) list = SequenceConstruct(ones)"""
    model = agree(graph(body, "best, size, list, other"), (X, INSIDE))
    best, size, (ones,), other = jax.jit(model)(X, OUTSIDE)
    assert (best == LEAST).all()
    assert size == LEAST
    assert np.isnan(ones).all()
    assert other.all()


def test_only_the_rows_of_a_batch_that_fail_are_marked():
    model = load(graph(f"{WINDOW} whole = Cast<to=12>(w) y = Identity(whole)"))
    assert_close(jax.vmap(model, (None, 0))(X, np.stack([INSIDE, OUTSIDE])), [[3, 2], [2**32 - 1] * 2])


def test_gradients_through_a_loop_whose_condition_is_a_float():
    body = """y = Loop(trips, yes, x) <body = b (int64 i, bool c, state) => (go, next) {
        a = Add(s, i) e = Add(a, two) w = Slice(x, a, e) sum = ReduceSum<keepdims=0>(w)
        next = Add(state, sum) top = ReduceMax<keepdims=0>(next) go = Greater(top, sum) }>"""
    model = load(graph(body))
    gradient = jax.jit(jax.grad(lambda x, s: model(x, s).sum()))
    assert_close(gradient(X, INSIDE), [1, 6, 11, 6, 1])
    assert np.isnan(gradient(X, OUTSIDE)).all()


def test_a_window_in_a_loop_that_takes_no_trip():
    body = f"""y = Loop(m, yes, x) <body = b (int64 i, bool c, state) => (go, next) {{
        go = Identity(c) {WINDOW} sum = ReduceSum(w) next = Add(state, sum) }}>"""
    run = jax.jit(load(graph(body, inputs=", int64 m")))
    assert_same([run(X, OUTSIDE, 0), run(X, INSIDE, 1), run(X, OUTSIDE, 1)], [X, X + 5, X * np.nan])


@pytest.mark.parametrize(("to", "name"), [(9, "bool"), (2, "uint8")])
def test_an_output_with_no_value_that_stands_out(to, name):
    model = agree(graph(f"{WINDOW} y = Cast<to={to}>(w)"), (X, INSIDE), (X, OUTSIDE), jit=False)
    assert_close(jax.jit(lambda x: model(x, OUTSIDE))(X), model(X, OUTSIDE))
    with pytest.raises(onnx2jax.DynamicShapeError, match=f'Slice.*output "y" is {name}'):
        jax.jit(model)(X, INSIDE)


def test_a_bad_index_stops_a_program_whose_outputs_cannot_show_it():
    run = jax.jit(load(graph("w = Gather(x, s) y = Cast<to=9>(w)")))
    assert run(X, INSIDE).all()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match='InputError: node "w"'):
        run(X, OUTSIDE + 1).block_until_ready()


LOOKUP = "g (int64[2] i) => (y, best) <float[3] t = {5, 7, 6}> { y = Gather(t, i) best = ArgMax(y) }"


def test_a_direct_call_names_the_node_and_the_value_every_time():
    model = load(LOOKUP)
    for _ in range(3):
        assert_close(model(np.array([0, -1]))[0], [5, 6])
        with pytest.raises(onnx2jax.InputError, match='node "y": index 3 is out of range'):
            model(np.array([0, 3]))


def test_checkify_names_the_node():
    checked = jax.jit(checkify.checkify(load(LOOKUP)))
    assert checked(np.array([0, 1]))[0].get() is None
    assert 'node "y": index (traced) is out of range' in checked(np.array([0, 3]))[0].get()


def test_an_export_marks_its_outputs():
    exported = jax.export.export(jax.jit(load(LOOKUP)))(np.int32([0, 1]))
    y, best = exported.call(np.int32([0, 3]))
    assert np.isnan(y).all() and best == LEAST


def test_a_model_that_cannot_fail_has_no_fault_code():
    model = load("g (float[3] x) => (y) { best = ArgMax(x) y = Gather(x, best) }")
    assert "nan" not in str(jax.make_jaxpr(model)(X[:3])).replace("fill_value=nan", "")
