"""The rules for 64-bit types."""

import pickle

import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, f32, mlp, normal

pytestmark = pytest.mark.as_users

CALLS = [lambda model, x: model(x), jax.jit(lambda model, x: model(x))]
INDEX = np.array([0, 199])


def lookup(table):
    return onnx2jax.load(build("y = Gather(table, x)", {"x": INDEX}, {"table": table}))


def test_an_output_narrows_only_if_it_fits():
    model = onnx2jax.load(build("y = Neg(x)", {"x": INDEX}))
    assert model(INDEX).dtype == np.int32
    with pytest.raises(onnx2jax.InputError, match=r"holds -1099511627776.*jax_enable_x64"):
        model(np.array([0, 2**40]))


@pytest.mark.parametrize("x64_at_load", [False, True])
def test_a_table_that_needs_64_bits_is_exact_refused_or_marked(x64_at_load):
    with jax.enable_x64(x64_at_load):
        model = lookup(2**40 + np.arange(200))
    direct, traced = CALLS
    with pytest.raises(onnx2jax.InputError, match="does not fit in int32"):
        direct(model, INDEX)
    assert_close(traced(model, INDEX), [-(2**31)] * 2)
    with jax.enable_x64(True):
        for call in CALLS:
            assert_close(call(model, INDEX), 2**40 + INDEX)


def exported(model, x, shape):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    artifact = jax.export.export(jax.jit(model), platforms=["cpu", "cuda"])(spec)
    return artifact.call(x)


TRANSFORMS = {
    "direct": lambda model, x: model(x),
    "jit": lambda model, x: jax.jit(model)(x),
    "as an argument": CALLS[1],
    "vmap": lambda model, x: jax.jit(jax.vmap(model))(x[None])[0],
    "scan": lambda model, x: jax.lax.map(model, x[None])[0],
    "checkpoint": lambda model, x: jax.checkpoint(model)(x),
    "export": lambda model, x: exported(model, x, str(len(x))),
    "polymorphic": lambda model, x: exported(model, x, "n"),
    "pickle": lambda model, x: pickle.loads(pickle.dumps(model))(x),
    "padded": lambda model, x: model.padded(onnx2jax.Padded(np.pad(x, (0, 2)), {0: len(x)})).data[: len(x)],
}
FAR = f32([10_000.5, 10_001.5, 9_999.5])
SPREAD = """d = Cast<to=11>(x) s = Mul(d, d) a = ReduceMean(s) m = ReduceMean(d) b = Mul(m, m) v = Sub(a, b)
    f = Cast<to=1>(v) y = Mul(f, x)"""


@pytest.mark.parametrize("name", TRANSFORMS)
def test_integers_have_64_bits_inside_a_model(name):
    x = np.int32([123_456, 7_654_321, 5])
    body = "w = Cast<to=7>(x) p = Mul(w, prime) y = Mod(p, rows)"
    model = onnx2jax.load(build(body, {"x": x}, {"prime": np.int64(1_000_003), "rows": np.int64(1000)}))
    assert_close(TRANSFORMS[name](model, x), x.astype(np.int64) * 1_000_003 % 1000)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_doubles_have_64_bits_inside_a_model(name):
    assert_close(TRANSFORMS[name](onnx2jax.load(build(SPREAD, {"x": FAR})), FAR), FAR * 2 / 3)


def test_derivatives_have_64_bits_too():
    model = onnx2jax.load(build(SPREAD, {"x": FAR}, outputs="f"))
    gradient = jax.grad(lambda x: model(x)[0])
    for run in (gradient, jax.jit(gradient)):
        assert_close(run(FAR), f32([0, 2, -2]) / 3)
    assert_close(jax.hessian(lambda x: model(x)[0])(FAR), f32(np.eye(3) * 2 / 3 - 2 / 9))


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("x64_at_load", [False, True])
@pytest.mark.parametrize("table", [normal(200, dtype=np.float64), np.arange(200)], ids=["float", "int"])
def test_the_setting_at_the_call_decides(call, x64_at_load, table):
    with jax.enable_x64(x64_at_load):
        model = lookup(table)
    for x64 in (False, True, False):
        with jax.enable_x64(x64):
            got, want = call(model, INDEX), jax.numpy.asarray(table[INDEX])
            assert got.dtype == want.dtype
            assert_close(got, want, 0)


def test_a_float32_model_takes_float64_and_computes_in_float32():
    proto, x, _ = mlp()
    model = onnx2jax.load(proto)
    with jax.enable_x64(True):
        wide = x.astype(np.float64)
        assert model(wide).dtype == np.float32
        assert_close(model(wide), model(x), 0)
        assert jax.grad(lambda x: model(x).sum())(wide).dtype == np.float64
