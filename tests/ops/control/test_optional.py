import jax
import numpy as np
import pytest

import onnx2jax
from tests.graphs import assert_same, load
from tests.models import normal


def test_an_optional_input():
    model = load("""g (optional(float[n]) o, float[n] x) => (y, optional(float[n]) same) {
        has = OptionalHasElement(o) same = Identity(o)
        y = If(has) <
            then_branch = t () => (a) { v = OptionalGetElement(o) a = Add(v, x) },
            else_branch = e () => (b) { b = Identity(x) }>
    }""")
    o, x = normal(2), normal(2)
    assert [spec.kind for spec in model.inputs] == ["optional", "tensor"]
    assert [spec.kind for spec in model.outputs] == ["tensor", "optional"]
    for call in (model, jax.jit(model)):
        assert_same(call(o, x), (o + x, o))
        assert_same(call(None, x), (x, None))
    assert_same(model(x=x), (x, None))


def test_an_optional_sequence():
    model = load("""g (optional(seq(float[n])) o) => (y, again) {
        s = OptionalGetElement(o) y = ConcatFromSequence<axis=0>(s) again = Optional(s)
    }""")
    items = [normal(2), normal(3), normal(1)]
    assert_same(model(items), (np.concatenate(items), items))
    with pytest.raises(onnx2jax.ShapeError, match="the optional is empty"):
        model(None)
