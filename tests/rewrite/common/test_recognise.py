import numpy as np
import pytest

import onnx2jax
from onnx2jax import core
from onnx2jax.rewrite.common.recognise import recognise
from onnx2jax.rewrite.rules import apply_rewrite
from onnx2jax.rewrite.target import CPU
from tests.models import build, normal
from tests.rewrite.graphs import checked, count, meanings, tensor


def spelled(x, log, peak_axis, sum_axis, keepdims=True):
    shifted = x - core.reduce_max(x, peak_axis, keepdims)
    powers = core.exp(shifted)
    total = core.reduce_sum(powers, sum_axis, keepdims)
    return shifted - core.log(total) if log else powers / total


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_softmax_is_recognised(log, axis):
    assert count(checked(recognise, spelled(tensor(3, 4), log, axis, axis)), core.Softmax) == 1


@pytest.mark.parametrize("arguments", [(0, 1), (1, 1, False)])
def test_a_lookalike_is_left(arguments):
    assert not count(checked(recognise, spelled(tensor(3, 3), False, *arguments)), core.Softmax)


NUMBERS = {
    "two": 2,
    "three": 3,
    "eps": 1e-5,
    "half": 0.5,
    "one": 1,
    "root": 2**0.5,
    "a": 0.7978846,
    "b": 0.044715,
}
CENTRED = "m = ReduceMean<axes=[-1]>(x) d = Sub(x, m)"
NORMED = "s = Pow(d, two) v = ReduceMean<axes=[-1]>(s) e = Add(v, eps) r = Sqrt(e)"
GATED = "g = Add(e, one) p = Mul(x, g) y = Mul(p, half)"


@pytest.mark.parametrize(
    ("body", "want"),
    [
        (f"{CENTRED} {NORMED} y = Div(d, r)", core.LayerNorm((1,))),
        (f"d = Identity(x) {NORMED} y = Div(d, r)", core.RmsNorm((1,))),
        (f"d = Identity(x) {NORMED} i = Reciprocal(r) y = Mul(i, d)", core.RmsNorm((1,))),
        (f"m = ReduceMean<axes=[0]>(x) d = Sub(x, m) {NORMED} y = Div(d, r)", core.RmsNorm((1,))),
        (f"{CENTRED} {NORMED} y = Div(x, r)", None),
        (f"z = Div(x, root) e = Erf(z) {GATED}", core.Gelu(False)),
        (f"z = Div(x, two) e = Erf(z) {GATED}", None),
        (f"c = Pow(x, three) u = Mul(c, b) w = Add(x, u) z = Mul(w, a) e = Tanh(z) {GATED}", core.Gelu(True)),
        ("s = MatMul(x, x) p = Softmax(s) y = MatMul(p, x)", core.Attention(4, (1,))),
        ("p = Softmax(x) y = MatMul(p, x)", None),
        ("w = Mul(x, x) y = LayerNormalization(x, w)", core.LayerNorm((1,))),
    ],
)
def test_what_a_file_means_is_found(body, want):
    x = normal(4, 4)
    proto = build(body, {"x": x}, {k: np.float32(v) for k, v in NUMBERS.items()}, opset=17)
    model = onnx2jax.load(proto)
    model(x)
    (graph,) = model._program.store.graphs.values()
    assert meanings(apply_rewrite(graph, recognise, CPU)) == [want] * (want is not None)
