import warnings

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime import call
from tests.models import build, f32

X = f32([-1, 1])


def warnings_of(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    assert {warning.filename for warning in caught} <= {__file__}
    return [str(warning.message) for warning in caught]


def test_many_shapes_warn_once():
    model = onnx2jax.load(build("y = Cosh(x)", {"x": X}))

    def trace(sizes):
        return warnings_of(lambda: [jax.eval_shape(model, np.zeros(size, np.float32)) for size in sizes])

    assert not trace([*range(1, call.MANY_SHAPES)] * 2)
    (message,) = trace(range(call.MANY_SHAPES, call.MANY_SHAPES + 3))
    assert "model.padded" in message


def named_model():
    proto = build("a = Neg(x) y = Sqrt(a)", {"x": X})
    proto.graph.node[0].name, proto.graph.node[1].name = "/block/flip", "/block/radical"
    return onnx2jax.load(proto)


def test_node_names_reach_the_compiled_program():
    """Profiles show each instruction's `op_name`."""
    assert "block/radical/sqrt" in named_model().lower(X).compile().as_text()


@pytest.mark.parametrize("run", [lambda m: m(X), lambda m: jax.jit(lambda m, x: m(x))(m, X)])
def test_debug_nans_names_the_node(run):
    model = named_model()
    model(X)
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="/block/radical"):
        run(model)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_debug_nans_names_the_node_of_a_backward_pass(wrap):
    x = np.zeros(3, np.float32)
    model = onnx2jax.load(build('["/block/radical"] r = Sqrt(x) y = Mul(r, r)', {"x": x}))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="/block/radical"):
        wrap(jax.grad(lambda x: model(x).sum()))(x)
