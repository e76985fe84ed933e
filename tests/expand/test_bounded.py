"""Operators whose sizes depend on data, or that choose by a size, on bounded sizes."""

import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import assert_same, load, parse
from tests.models import f32, normal, rng, session
from tests.padded import cropped, free_axes, in_buckets, poisoned

CONSTANTS = """<
    float zero = {0}, float half = {0.5}, float three = {3}, int64 first = {0}, int64 step = {1},
    int64[1] origin = {0}, int64[1] two = {2}, int64[1] rest = {-1}, float[2] ones = {1, 1}, bool yes = {1}
>"""
POSITIVE = "keep = Greater(x, zero)  p = Compress(x, keep)"
COUNT = "keep = Greater(x, zero)  flags = Cast<to=7>(keep)  k = ReduceSum(flags)"
GROW = """[grow] y = Loop(n, yes, x) <body = g (int64 i, bool go, s) => (bool on, t) {
    on = Identity(go)  t = Concat<axis=0>(s, x)
}>"""


def branches(if_true, if_false):
    return (
        f"y = If(c) <then_branch = t () => (a) {{ {if_true} }}, else_branch = e () => (b) {{ {if_false} }}>"
    )


def over_rows(step):
    body = f"g (int64 i, bool go) => (bool on, float e) {{ v = Gather(x, i)  {step} }}"
    return f"n = Size(x)  y = Loop(n, yes) <body = {body}>"


# From a vector x to y, with bounds if it needs any.
BODIES = {
    "NonZero": "r = Relu(x)  column = Unsqueeze(r, rest)  m = Mul(r, column)  y = NonZero(m)",
    "Compress": f"{POSITIVE}  y = Softmax(p)",
    "Unique": "r = Round(x)  u, i, j, c = Unique<sorted=0>(r)  y = Concat<axis=0>(i, j, c)",
    "TopK": f"{COUNT}  y, i = TopK(x, k)",
    "Slice": f"{COUNT}  a = Slice(x, origin, k)  b = Slice(x, k, origin, origin, rest)"
    "  y = Concat<axis=0>(a, b)",
    "a window that leaves": f"{COUNT}  end = Add(k, two)  y = Slice(x, k, end)",
    "Range": (f"{COUNT}  n = Squeeze(k)  [made] y = Range(first, n, step)", {"made_size": 6}),
    "float Range": (
        "a = Abs(x)  s = ReduceSum<keepdims=0>(a)  [made] y = Range(zero, s, half)",
        {"made_size": 30},
    ),
    "Expand": (f"{COUNT}  s = Concat<axis=0>(k, two)  [made] y = Expand(ones, s)", {"made_size": 6}),
    "Reshape": "t = Tile(x, two)  m = ReduceMax(x)  z = Mul(m, zero)  i = Cast<to=7>(z)  r = Add(i, rest)"
    "  s = Concat<axis=0>(two, r)  y = Reshape(t, s)",
    "Pad": (f'{COUNT}  s = Concat<axis=0>(k, two)  [made] y = Pad<mode="edge">(x, s)', {"made_size": 6}),
    "Pad that crops": (
        f"{COUNT}  c = Neg(k)  s = Concat<axis=0>(c, two)  [made] y = Pad(x, s)",
        {"made_size": 0},
    ),
    "a length from a float": "n = Shape(x)  f = Cast<to=1>(n)  d = Div(f, three)  c = Ceil(d)"
    "  k = Cast<to=7>(c)  y = ConstantOfShape(k)",
    "Resize by a computed scale": "n = Shape(x)  f = Cast<to=1>(n)  g = Add(f, three)  s = Div(g, f)"
    '  y = Resize(x, "", s)',
    "If with two lengths": "s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)  "
    + branches("a = Concat<axis=0>(x, ones)", f"{POSITIVE}  b = Neg(p)"),
    "If on a count": f"{POSITIVE}  n = Size(p)  c = Equal(n, first)  "
    + branches("a = Identity(ones)", "k = Constant<value_ints=[1]>()  b, i = TopK(p, k)"),
    "a Loop over the rows": over_rows("on = Identity(go)  m = ReduceMax<keepdims=0>(x)  e = Sub(v, m)"),
    "a Loop that exits early": over_rows("e = Neg(v)  on = Less(v, half)"),
    "a count inside a Loop": over_rows(
        "on = Identity(go)  keep = GreaterOrEqual(x, v)  p = Compress(x, keep)  e = ReduceMean<keepdims=0>(p)"
    ),
    "a Loop whose state grows": f"n = Squeeze(two)  {GROW}",
}


def compare(text, calls, bounds=None, room=6, opset=21):
    """With ONNX Runtime: as one ragged batch under `jit`, and in buckets."""
    model, reference = load(text, opset, bounds=bounds), session(parse(text, opset))
    stream = [{spec.name: x for spec, x in zip(model.inputs, call, strict=True)} for call in calls]
    given = [
        [poisoned(x[spec.name], dict.fromkeys(free_axes(spec), room)) for spec in model.inputs]
        for x in stream
    ]
    results = jax.jit(jax.vmap(model.padded))(*jax.tree.map(lambda *xs: np.stack(xs), *given))
    for i, inputs in enumerate(stream):
        (want,) = reference.run(None, inputs)
        assert_same(cropped(jax.tree.map(lambda x, i=i: x[i], results)), want)
    assert_same(in_buckets(model, stream[-1])[0], [want])


@pytest.mark.parametrize("name", BODIES)
def test_computed_sizes(name):
    body, bounds = BODIES[name] if isinstance(BODIES[name], tuple) else (BODIES[name], None)
    calls = [[f32(x)] for x in ([-1.1], [0.3, 0.7], [1, -2, 0.9, 3, 0.1, 1.2], [-0.4, 0.2, -3.1, 1.3, 0.8])]
    compare(f"g (float[n] x) => (y) {CONSTANTS} {{ {body} }}", calls, bounds)


def test_non_max_suppression():
    text = """g (float[1, n, 4] boxes, float[1, 2, n] scores) => (y)
        <int64 most = {9223372036854775807}, float overlap = {0.2}, float least = {0.3}> {
        y = NonMaxSuppression(boxes, scores, most, overlap, least)
    }"""
    compare(text, [[f32(rng.random((1, n, 4))), f32(rng.random((1, 2, n)))] for n in (1, 30, 17)], room=30)


def test_nearest_upsampling_rounds_by_a_computed_scale():
    text = "g (float[n] x, float[1] s) => (y) { [made] y = Resize(x, s) }"
    compare(text, [[normal(5), f32([scale])] for scale in (0.7, 1.5, 0.45)], {"made_size": 9}, opset=10)


def test_a_float_range_that_float32_cannot_count_is_not_valid():
    text = (
        "g (float end) => (y) <float start = {0}, float step = {0.1}> { [made] y = Range(start, end, step) }"
    )
    model = load(text, bounds={"made_size": 9})
    assert [bool(model.padded(f32(end)).valid) for end in (0.3, 0.35)] == [False, True]


def test_branches_of_two_ranks_are_served_one_at_a_time():
    body = "n = Size(x)  c = Equal(n, step)  " + branches("a = Squeeze(x, origin)", "b = Neg(x)")
    model = load(f"g (float[n] x) => (y) {CONSTANTS} {{ {body} }}")
    assert [bool(model.padded(poisoned(normal(n), {0: 3})).valid) for n in (1, 2, 3)] == [False, True, True]


# Each runs only if x has this many positive elements: otherwise the Concat gets operands of two ranks.
ONLY_ONE_COUNT = {
    0: "n = Size(p)  c = Greater(n, first)  " + branches("a = Unsqueeze(x, origin)", "b = Neg(x)"),
    1: "q = Squeeze(p)  r = Unsqueeze(q, origin)  y = Concat<axis=0>(r, x)",
}


@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("count", ONLY_ONE_COUNT)
def test_a_choice_by_a_count_avoids_a_path_that_cannot_run(count, in_a_branch):
    body = f"{POSITIVE}  {ONLY_ONE_COUNT[count]}  z = Concat<axis=0>(y, x)"
    if in_a_branch:
        body = f"""o = If(flag) <
            then_branch = t () => (z) {{ {body} }}, else_branch = e () => (w) {{ w = Tile(x, two) }}
        >"""
    text = f"g (float[n] x, bool flag) => ({'o' if in_a_branch else 'z'}) {CONSTANTS} {{ {body} }}"
    x, flag = f32([-1, -2, count - 0.5]), np.array(True)
    compare(text, [[x, flag], [x[1:], flag]])
    assert not load(text).padded(poisoned(f32([1, 2, 3]), {0: 6}), flag).valid


def test_a_size_that_changes_between_trips_is_refused():
    body = f"n = Size(x)  {GROW}"
    with pytest.raises(onnx2jax.DynamicShapeError, match=r'"grow".*the state changes shape'):
        load(f"g (float[n] x) => (y) {CONSTANTS} {{ {body} }}").padded(poisoned(normal(2), {0: 3}))
