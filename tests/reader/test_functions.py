import jax
import numpy as np

from tests.graphs import assert_same, load
from tests.models import assert_close, normal

FUNCTIONS = """
    g (float[n] x) => (given, default, nested) {
        given = local.Leak<slope = 0.25>(x) default = local.Leak(x) nested = local.Twice<both = 0.1>(x)
    }
    <domain: "local", opset_import: ["" : 21]>
    Leak <slope: float = 0.5> (x) => (y) { y = LeakyRelu<alpha: float = @slope>(x) }
    <domain: "local", opset_import: ["" : 21, "local" : 1]>
    Twice <both> (x) => (y) {
        two = Constant<value_int = 2>()
        y = Loop(two, "", x) <body = b (int64 i, bool c, s) => (go, next) {
            go = Identity(c) next = local.Leak<slope: float = @both>(s)
        }>
    }
"""


def test_functions_with_references_and_defaults_inside_a_loop():
    x = -abs(normal(3))
    assert_same(jax.jit(load(FUNCTIONS))(x), (0.25 * x, 0.5 * x, 0.01 * x))


def test_overloads_and_a_stream_for_each_call():
    model = load("""
        g (float[n] x) => (a, b, c) { a = local.F:neg(x) b = local.F:noise(x) c = local.F:noise(x) }
        <domain: "local", overload: "neg", opset_import: ["" : 21]> F (x) => (y) { y = Neg(x) }
        <domain: "local", overload: "noise", opset_import: ["" : 21]> F (x) => (y) { y = RandomNormalLike(x) }
    """)
    x = normal(3)
    a, b, c = model(x, rng_key=jax.random.key(0))
    assert_close(a, -x)
    assert len(np.unique([b, c])) == 6
