"""A loaded model against the same function written in JAX, under transformations in any order."""

from itertools import permutations

import jax
import jax.numpy as jnp
import pytest

import onnx2jax
from tests.models import assert_close, build, mlp, normal

PROTO, X, BY_HAND = mlp()
MODEL = onnx2jax.load(PROTO)


# Each turns a function of (params, x) into another, whose result has the shape of x.
def vmap_inputs(f):
    return lambda p, x: jax.vmap(f, (None, 0))(p, jnp.stack([x, x / 2])).sum(0)


def vmap_weights(f):
    return lambda p, x: jax.vmap(f, (0, None))(jax.tree.map(lambda w: jnp.stack([w, w / 2]), p), x).sum(0)


def grad(f):
    def gradient(p, x):
        dp, dx = jax.grad(lambda p, x: f(p, x).sum(), (0, 1))(p, x)
        return dx + dp["w"].mean(0)

    return gradient


def jvp(f):
    return lambda p, x: jax.jvp(f, (p, x), (p, x))[1]


def scan(f):
    return lambda p, x: jax.lax.scan(lambda x, _: (f(p, x) / 4, None), x, length=2)[0]


ORDERS = [*permutations([grad, vmap_weights, scan]), *permutations([jvp, vmap_inputs, jax.checkpoint])]


@pytest.mark.parametrize("order", ORDERS, ids=lambda order: "-".join(t.__name__ for t in order))
def test_any_order(order):
    functions = MODEL.apply, BY_HAND
    for transform in order:
        functions = tuple(map(transform, functions))
    assert_close(*jax.jit(lambda p, x: [f(p, x) for f in functions])(MODEL.params, X), 1e-4)


@pytest.mark.parametrize("transform", [vmap_inputs, vmap_weights, grad, jvp, scan, jax.checkpoint])
def test_outside_jit(transform):
    assert_close(transform(MODEL.apply)(MODEL.params, X), transform(BY_HAND)(MODEL.params, X))


def test_eval_shape_needs_no_weights():
    abstract = jax.eval_shape(lambda: MODEL)
    assert jax.eval_shape(lambda model, x: model(x), abstract, X).shape == (1, 3)


@pytest.mark.parametrize("optimize", [True, False])
def test_batched_hessians_through_convolution_and_pooling(optimize):
    xs, kernel = normal(2, 1, 1, 3, 3), normal(2, 1, 2, 2)
    body = "c = Conv(x, k) p = MaxPool<kernel_shape=[2,2]>(c) y = LogSoftmax<axis=1>(p)"
    model = onnx2jax.load(build(body, {"x": xs[0]}, {"k": kernel}), optimize=optimize)

    def loaded(x):
        return model(x)[0, 0, 0, 0]

    def by_hand(x):
        return jax.nn.log_softmax(jax.lax.conv(x, kernel, (1, 1), "VALID").max((0, 2, 3)))[0]

    hessians = jax.hessian(by_hand), jax.hessian(loaded), jax.jacrev(jax.jacrev(loaded))
    want, *results = jax.jit(lambda xs: [jax.vmap(hessian)(xs) for hessian in hessians])(xs)
    for got in results:
        assert_close(got, want, 1e-4)
