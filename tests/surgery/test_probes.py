import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import InputError
from onnx2jax.runtime.store import COMPILED
from tests.models import assert_close, build, f32, normal, onnxruntime

X, W, V = normal(2, 3), normal(3, 4), normal(4, 3)
H = X @ W
BODY = "h = MatMul(x, w) t = Tanh(h) p = MatMul(t, v) s = Shape(x) r = Reshape(p, s) y = Add(r, x)"
MODEL = onnx2jax.load(build(BODY, {"x": X}, {"w": W, "v": V}))


def by_hand(t, x=X):
    return t @ V + x


def edited(edits, model=MODEL, x=X, **options):
    return model.run({"x": x}, edits=edits, **options)["y"]


def test_outputs_are_those_asked_for_in_that_order():
    assert_close(MODEL.run({"x": X})["y"], by_hand(np.tanh(H)))
    for _ in range(2):  # the second call takes the shortcut, which must not be the whole model's
        found = MODEL.run({"x": X}, outputs=["t", "[hx]", "w", "t"])
        assert list(found) == ["t", "x", "h", "w"]
        for got, want in zip(found.values(), [np.tanh(H), X, H, W], strict=True):
            assert_close(got, want)


def test_an_exact_name_is_not_a_pattern():
    proto = build("a = Neg(x) a0 = Abs(x) y = Add(a, a0)", {"x": X})
    proto.graph.node[0].output[0] = proto.graph.node[2].input[0] = "a[0]"
    found = onnx2jax.load(proto).run({"x": X}, outputs="a[0]", edits={"a[0]": lambda a: 2 * a})
    assert list(found) == ["a[0]"]
    assert_close(found["a[0]"], -2 * X)


def test_a_tensor_inside_a_composite_can_be_read_and_edited():
    body = "k = Transpose(x) s = MatMul(x, k) p = Softmax(s) y = MatMul(p, x)"
    model, (want,) = (
        onnx2jax.load(build(body, {"x": X})),
        onnxruntime(build(body, {"x": X}, outputs="p"), {"x": X}),
    )
    found = model.run({"x": X}, outputs=["p", "y"], edits={"p": lambda p: p * f32([1, 0])})
    assert_close(found["p"], want * [1, 0])
    assert_close(found["y"], want * [1, 0] @ X)


def test_a_new_function_is_not_compiled_and_is_never_stale():
    scale, seen = np.ones(4, np.float32), []

    def edit(t):
        seen.append(t)
        return np.asarray(t) * scale

    edited({"t": lambda t: t})
    before = len(COMPILED._entries)
    for value in (2, 3):
        scale[0] = value
        assert_close(edited({"t": edit}), by_hand(np.tanh(H) * scale))
    assert len(COMPILED._entries) <= before and len(seen) == 2


def test_transformations_reach_what_an_edit_closes_over():
    def ours(scale, params, x):
        return edited({"h": lambda h: h * scale}, x=x, params=params).sum()

    def plain(scale, params, x):
        return (jnp.tanh(x @ params["w"] * scale) @ params["v"] + x).sum()

    scales = normal(2, 4)
    for transform in (
        lambda f: jax.grad(f)(scales[0], MODEL.params, X),
        lambda f: jax.jit(jax.vmap(jax.grad(f, (0, 1, 2)), (0, None, None)))(scales, MODEL.params, X),
    ):
        jax.tree.map(assert_close, transform(ours), transform(plain))


@pytest.mark.parametrize(
    ("edits", "want"),
    [
        ({"x": lambda x: -x}, by_hand(np.tanh(-H), -X)),
        ({"w": lambda w: w.at[0].set(0)}, by_hand(np.tanh(X[:, 1:] @ W[1:]))),
        ({"y": lambda y: y + 1}, by_hand(np.tanh(H)) + 1),
        ({"t": lambda t: t > 0}, by_hand(H > 0)),
        ({"[ht]": lambda z: 2 * z, "t": lambda t: t + 1}, by_hand(2 * np.tanh(2 * H) + 1)),
    ],
)
def test_any_tensor_can_be_edited(edits, want):
    assert_close(edited(edits), want)


def test_an_edit_may_change_a_size():
    body = "t = Tanh(x) s = Shape(t) z = ConstantOfShape(s) y = Add(t, z)"
    model = onnx2jax.load(build(body, {"x": X}, symbolic=False))
    for width in (1, 2, 1):
        assert_close(edited({"t": lambda t, n=width: t[:, :n]}, model), np.tanh(X)[:, :width])
    with pytest.raises(onnx2jax.ShapeError, match="MatMul"):
        edited({"t": lambda t: t[:, :2]})


def test_an_edit_that_no_output_needs_is_not_called():
    assert_close(MODEL.run({"x": X}, outputs=["h"], edits={"t": pytest.fail})["h"], H)


def test_noise_is_that_of_the_plain_call():
    model = onnx2jax.load(build("t = Neg(x) n = RandomNormalLike(t) y = Add(t, n)", {"x": X}))
    key = jax.random.key(1)
    assert_close(edited({"t": lambda t: t}, model, rng_key=key), model(X, rng_key=key))


BRANCHES = """
    t = Tanh(x) unused = Neg(x) list = SequenceConstruct(t) first = ConcatFromSequence<axis=0>(list)
    total = ReduceSum<keepdims=0>(first) flag = Greater(total, zero)
    y = If<then_branch = a () => (u) { u = Exp(t) }, else_branch = b () => (v) { v = Neg(t) }>(flag)
"""
BRANCHING = onnx2jax.load(build(BRANCHES, {"x": X}, {"zero": f32(0)}))


def test_a_subgraph_sees_the_edit():
    assert_close(edited({"t": abs}, BRANCHING), np.exp(abs(np.tanh(X))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["*/totl"]}, 'matches no tensor; the closest are: "total"'),
        ({"outputs": []}, "is empty"),
        ({"outputs": 3}, "takes names or patterns"),
        ({"outputs": ["u"]}, 'inside node "y"'),
        ({"outputs": ["unused"]}, "no output of this model needs"),
        ({"edits": [abs]}, "takes a dict"),
        ({"edits": {"t": X}}, "lambda x: value"),
        ({"edits": {"list": abs}}, "not a tensor"),
        ({"edits": {"t": lambda t: None}}, "returned None"),
        ({"edits": {"t": lambda t: "text"}}, 'edit of "t" must be float32'),
        ({"edits": {"t": lambda t: 0.0}}, "keep the number of axes"),
        ({"edits": {"flag": lambda flag: flag * 0.5}}, 'edit of "flag" must be bool'),
    ],
)
def test_refusals(options, message):
    with pytest.raises(InputError, match=message):
        BRANCHING.run({"x": X}, **options)


def test_a_size_that_follows_from_a_traced_edit_is_named():
    model = onnx2jax.load(build("t = Relu(x) y = NonZero(t)", {"x": X}))
    assert_close(edited({"t": lambda t: t == 0}, model), np.array(np.nonzero(X <= 0)))
    with pytest.raises(onnx2jax.DynamicShapeError, match='"t", whose edit'):
        jax.jit(lambda scale: edited({"t": lambda t: t * scale}, model))(1.0)
