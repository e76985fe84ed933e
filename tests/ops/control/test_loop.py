import itertools

import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import agree, assert_same, load, parse, program, stages
from tests.models import assert_close, f32, normal

X = f32([1, 2, 3])
CONSTANTS = """
    yes = Constant<value = bool {1}>() no = Constant<value = bool {0}>()
    zero = Constant<value_ints = [0]>() one = Constant<value_ints = [1]>() two = Constant<value_ints = [2]>()
    three = Constant<value_int = 3>() five = Constant<value_int = 5>()
    length = Size(x) cap = Constant<value_float = 20.0>()
"""
GO_ON = "go = Identity(going)"
WHILE_SMALL = "total = ReduceSum<keepdims=0>(next) go = Less(total, cap)"
DOUBLE = "next = Add(s, s)"
ROW = "row = Neg(s)"


def looping(operands, body, *, rows=False, inputs="", before="", after="", outputs=None):
    """A loop whose body makes `go` and `next` from `i`, `going` and `s`, and with `rows` also `row`."""
    return f"""g (float[n] x {inputs}) => ({outputs or ("y, rows" if rows else "y")}) {{
        {CONSTANTS} {before}
        y {", rows" * rows} = Loop({operands}) <
            body = b (int64 i, bool going, s) => (go, next {", row" * rows}) {{ {body} }}>
        {after}
    }}"""


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize(
    ("limit", "condition"), list(itertools.product(["five", "length", "m", '""'], ["yes", "c"]))
)
def test_each_way_to_give_the_limit_and_the_condition(limit, condition, rows):
    body = f"{DOUBLE} {WHILE_SMALL} {ROW * rows}"
    text = looping(f"{limit}, {condition}, x", body, rows=rows, inputs=", int64 m, bool c")
    agree(text, (X, 4, True), (X / 100, 2, True), jit=not rows)


@pytest.mark.parametrize("rows", [False, True])
@pytest.mark.parametrize("limit", ["five", "length", "m"])
def test_without_a_condition_the_bodys_still_ends_it(limit, rows):
    text = looping(f'{limit}, "", x', f"{DOUBLE} {WHILE_SMALL} {ROW * rows}", rows=rows, inputs=", int64 m")
    agree(text, (X, 4), (X / 100, 4), (X * 9, 1), jit=not rows)


@pytest.mark.parametrize("body", [f"next = Concat<axis=0>(s, x) {WHILE_SMALL}", f"{DOUBLE} go = Not(going)"])
def test_a_break_from_a_loop_that_grows_or_that_stops_at_once(body):
    agree(looping('five, "", x', f"{body} row = Identity(i)", rows=True), (X,), jit=False)


@pytest.mark.parametrize("go", [GO_ON, "go = Identity(yes)", "go = Constant<value = bool {1}>()"])
def test_a_for_loop_is_a_plain_scan(go):
    text = program(agree(looping('five, "", x', f"{DOUBLE} {go} {ROW}", rows=True), (X,)), X)
    assert "scan[" in text and "cond[" not in text and "while[" not in text


def test_with_neither_the_bodys_condition_ends_it():
    agree(looping('"", "", x', f"{DOUBLE} {WHILE_SMALL}"), (X,))


@pytest.mark.parametrize(
    ("operands", "m", "c"),
    [
        ("m, yes", 0, True),
        ("m, yes", -2, True),
        ("five, c", 1, False),
        ('"", c', 1, False),
        ("five, no", 1, True),
    ],
)
def test_zero_trips(operands, m, c):
    model = load(
        looping(f"{operands}, x", f"{DOUBLE} {WHILE_SMALL} {ROW}", rows=True, inputs=", int64 m, bool c")
    )
    assert_same(model(X, m, c), (X, np.zeros((0, 3))))


def test_a_condition_known_to_be_false_needs_no_read():
    model = load(looping("m, no, x", f"{DOUBLE} {WHILE_SMALL} {ROW}", rows=True, inputs=", int64 m"))
    assert_same(jax.jit(model)(X, 3), (X, np.zeros((0, 3))))


def test_a_known_count_is_a_scan_under_every_transformation():
    model = agree(looping("length, yes, x", f"next = Mul(s, x) {GO_ON} {ROW}", rows=True), (X,))
    assert str(model.outputs[1].shape) == "(n, n)"
    assert_close(jax.vmap(jax.grad(lambda x: model(x)[0].sum()))(np.stack([X, -X])), [4 * X**3, -4 * X**3])
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(model))(spec)
    assert_same(exported.call(X[:2]), (X[:2] ** 3, -np.stack([X[:2], X[:2] ** 2])))


def test_skipped_trips_put_no_nan_in_the_gradient():
    body = """
        root = Sqrt(s) next = Sub(root, x) least = ReduceMin<keepdims=0>(next)
        nought = Sub(cap, cap) go = Greater(least, nought)"""
    model = load(looping("five, yes, x", body))
    xs = f32([[4], [0.25]])  # the first turns negative at once, and the second stays at 0.25

    def by_hand(x, trips):
        s = x
        for _ in range(trips):
            s = jax.numpy.sqrt(s) - x
        return s.sum()

    want = np.stack([jax.grad(by_hand)(xs[0], 1), jax.grad(by_hand)(xs[1], 5)])
    assert_close(jax.jit(jax.grad(lambda x: model(x).sum()))(xs[0]), want[0])
    assert_close(jax.vmap(jax.grad(lambda x: model(x).sum()))(xs), want)
    assert_close(jax.grad(lambda xs: jax.vmap(model)(xs).sum())(xs), want)


@pytest.mark.parametrize("limit", ["five", '""'])
def test_scan_outputs_whose_length_depends_on_data(limit):
    model = load(looping(f"{limit}, yes, x", f"{DOUBLE} {WHILE_SMALL} {ROW}", rows=True))
    assert_close(jax.grad(lambda x: model(x)[1].sum())(X), [-3, -3, -3])
    with pytest.raises(onnx2jax.DynamicShapeError, match=r'\(Loop.*input "x"'):
        jax.jit(model)(X)


@pytest.mark.parametrize("limit", ["five", '""'])
def test_scan_outputs_that_nothing_uses_need_no_read(limit):
    text = looping(f"{limit}, yes, x", f"{DOUBLE} {WHILE_SMALL} {ROW}", rows=True, outputs="y")
    agree(text, (X,), (X / 8,))
    assert onnx2jax.infer_shapes(parse(text))["rows"].shape[1:] == load(text).inputs[0].shape


@pytest.mark.parametrize(
    ("operands", "body"),
    [
        ("length, yes", f"next = Sin(s) {GO_ON}"),
        ("length, yes", f"next = Sin(s) {WHILE_SMALL}"),
        ('"", yes', "next = Sin(s) go = Less(i, length)"),
        (
            "length, yes",
            f"a = Unsqueeze(i, zero) b = Add(a, one) w = Slice(x, a, b) next = Add(s, w) {GO_ON}",
        ),
    ],
)
def test_the_program_does_not_grow_with_the_trip_count(operands, body):
    rows = WHILE_SMALL not in body
    agree(text := looping(f"{operands}, x", f"{body} {ROW * rows}", rows=rows), (X,))
    lines = [program(load(text, kernels=False), normal(n)).count(" = ") for n in (20, 2000)]
    assert lines[0] == lines[1]


def test_a_condition_on_the_counter_inside_the_body():
    body = f"""early = Less(i, three) {GO_ON} next = If(early) <
        then_branch = t () => (a) {{ a = Mul(s, x) }}, else_branch = e () => (b) {{ b = Add(s, x) }}>"""
    model = agree(looping("five, yes, x", body), (X,))
    assert "scan[" in program(model, X)
    assert_close(jax.grad(lambda x: model(x).sum())(X), 4 * X**3 + 2)
    agree(looping("five, yes, x", body.replace("Add(s, x)", "Concat<axis=0>(s, x)")), (X,))


def test_state_that_changes_shape():
    grow = "next = Concat<axis=0>(s, x)"
    model = agree(looping("three, yes, x", f"{grow} {GO_ON}"), (X,))
    assert_close(jax.grad(lambda x: model(x).sum())(X), [4, 4, 4])
    text = looping('"", yes, x', f"{grow} {WHILE_SMALL} row = Identity(total)", rows=True)
    agree(text, (X,), (2 * X,), (X / 2,), (X,), jit=False)


def test_a_concrete_condition_beside_traced_state_that_changes_shape():
    model = load(looping('"", yes, x', "next = Concat<axis=0>(s, x) go = Less(i, m)", inputs=", int64 m"))
    assert_close(jax.jit(lambda x: model(x, 2))(X), np.tile(X, 4))


def test_trips_that_read_share_their_programs():
    body = f"""v = Gather(x, i) big = Greater(s, v) kept = Compress(s, big)
        t = ReduceSum(kept) next = Max(s, t) {GO_ON}"""
    counts = []
    for n in (6, 12):
        model = agree(
            looping("length, yes, x", body).replace("g (", f"g{n} ("), (np.ones(n, np.float32),), jit=False
        )
        counts.append(stages(model))
    assert counts[0] == counts[1]


def test_nested_loops():
    inner = """next = Loop(i, yes, s) <
        body = c (int64 j, bool on, t) => (still, u) { still = Identity(on) u = Add(t, x) }>"""
    agree(looping("five, yes, x", f"{inner} {GO_ON} {ROW}", rows=True), (X,))
    ragged = """t, parts = Loop(i, yes, s) <
        body = c (int64 j, bool on, r) => (still, u, v) { still = Identity(on) u = Add(r, x) v = Abs(r) }>
        sum = ReduceSum<keepdims=0>(parts) next = Add(t, sum)"""
    agree(looping("three, yes, x", f"{ragged} {GO_ON}"), (X,))


@pytest.mark.parametrize("step", [DOUBLE, "k = Cast<to=1>(i) d = Add(x, k) next = Concat<axis=0>(s, d)"])
@pytest.mark.parametrize("limit", ["once", '""'])
def test_a_loop_in_a_branch_runs_only_if_the_branch_is_taken(limit, step):
    """On negative numbers the loop without a limit would never end."""
    text = f"""g (float[n] x, bool c) => (y) {{ {CONSTANTS} once = Constant<value_int = 1>()
        y = If(c) <
            then_branch = t () => (a) {{
                z = Loop({limit}, c, x) <body = b (int64 i, bool going, s) => (go, next) {{
                    {step} {WHILE_SMALL}
                }}>
                a = ReduceSum(z)
            }},
            else_branch = e () => (b) {{ b = ReduceMax(x) }}>
    }}"""
    agree(text, (-X, False), (X, True), jit=step == DOUBLE)


def test_a_sequence_that_is_appended_to_is_a_scan_output():
    text = looping(
        "length, yes, empty",
        f"v = Gather(x, i) w = Mul(v, x) next = SequenceInsert(s, w) {GO_ON}",
        before="empty = SequenceEmpty()",
        after="z = ConcatFromSequence<axis=-1, new_axis=1>(y) flat = ConcatFromSequence<axis=0>(y)",
        outputs="y, z, flat",
    )
    assert "scan[" in program(agree(text, (X,)), X)


def test_a_sequence_that_is_read_in_the_loop():
    body = f"last = SequenceLength(s) k = Cast<to=1>(last) w = Mul(x, k) next = SequenceInsert(s, w) {GO_ON}"
    agree(looping("three, yes, first", body, before="first = SequenceConstruct(x)"), (X,))


def test_sequences_that_begin_as_one_and_change_places():
    text = f"""g (float[n] x) => (y, z) {{ {CONSTANTS} empty = SequenceEmpty()
        y, z = Loop(three, yes, empty, empty) <body = b (int64 i, bool going, p, q) => (go, r, s) {{
            {GO_ON} m = Neg(x) r = SequenceInsert(q, x) s = SequenceInsert(p, m)
        }}>
    }}"""
    agree(text, (X,))


WINDOWS = f"""g (float[n] x, int64 m) => (y, sums) {{ {CONSTANTS}
    y, sums = Loop(m, yes, zero) <body = b (int64 i, bool going, start) => (go, end, sum) {{
        {GO_ON} end = Add(start, two) window = Slice(x, start, end) sum = ReduceSum<keepdims=0>(window)
    }}>
}}"""


def test_a_window_whose_position_is_carried():
    agree(WINDOWS, *((normal(7), trips) for trips in (3, 4, 5, 2)), jit=False)
    model, x = load(WINDOWS, constants={"m": np.array(500)}), normal(1000)
    assert program(model, x).count(" = ") < 200
    assert_close(jax.jit(model)(x)[1], x.reshape(500, 2).sum(1))
    short = load(WINDOWS, constants={"m": np.array(2)})
    assert_close(jax.jit(short)(X)[1], [3, 3])


def test_a_window_in_a_loop_of_traced_length():
    body = f"a = Unsqueeze(i, zero) b = Add(a, one) w = Slice(x, a, b) next = Add(s, w) {GO_ON}"
    agree(looping("m, yes, x", body, inputs=", int64 m"), (X, 2), (X, 3))


def test_a_counter_declared_as_a_vector():
    text = looping("three, yes, x", f"{DOUBLE} {GO_ON} row = Identity(i)", rows=True)
    model = load(text.replace("int64 i, bool going", "int64[1] i, bool[1] going"))
    assert_close(model(X)[1], [[0], [1], [2]])


def test_each_trip_and_each_node_has_its_own_noise():
    noise = f"a = RandomUniformLike(x) b = RandomUniformLike(x) row = Concat<axis=0>(a, b) {GO_ON}"
    compiled, unrolled = (
        load(looping("five, yes, x", f"{noise} {step}", rows=True))
        for step in (DOUBLE, "next = Concat<axis=0>(s, x)")
    )
    rows = compiled(X, rng_key=jax.random.key(1))[1]
    assert len(np.unique(rows)) == rows.size == 30
    assert len(np.unique(unrolled(X, rng_key=jax.random.key(1))[1])) == 30
    assert_close(jax.jit(lambda key: compiled(X, rng_key=key))(jax.random.key(1))[1], rows)
    assert not np.isin(compiled(X)[1], compiled(X)[1]).any()


def test_a_body_with_too_few_outputs():
    text = looping("five, yes, x", f"{DOUBLE} {GO_ON}").replace("y  = Loop", "y, z = Loop")
    with pytest.raises(onnx2jax.InvalidModelError, match="each scan output"):
        load(text.replace("=> (y)", "=> (y, z)"))(X)
