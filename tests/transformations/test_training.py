"""Fine-tuning with each library takes the steps that plain gradient descent takes on the network by hand."""

import jax
import optax
import pytest

import onnx2jax
from tests.libraries import skip_if_behind_jax
from tests.models import assert_close, mlp

PROTO, X, BY_HAND = mlp()
MODEL = onnx2jax.load(PROTO)
RATE, STEPS = 0.01, 3


def loss(y):
    return (y**2).mean()


def with_optax():
    optimizer = optax.sgd(RATE)

    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.grad(lambda p: loss(MODEL.apply(p, X)))(params), state)
        return optax.apply_updates(params, updates), state

    params, state = MODEL.params, optimizer.init(MODEL.params)
    for _ in range(STEPS):
        params, state = step(params, state)
    return params


def with_equinox():
    import equinox as eqx

    class Network(eqx.Module):
        backbone: onnx2jax.Model

    @eqx.filter_jit
    def step(network):
        gradient = eqx.filter_grad(lambda network: loss(network.backbone(X)))(network)
        return eqx.apply_updates(network, jax.tree.map(lambda g: -RATE * g, gradient))

    network = Network(MODEL)
    for _ in range(STEPS):
        network = step(network)
    return network.backbone.params


def with_nnx_data():
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self):
            self.backbone = nnx.data(MODEL)
            self.weights = nnx.data({name: nnx.Param(w) for name, w in MODEL.params.items()})

        def params(self):
            return {name: w[...] for name, w in self.weights.items()}

    @nnx.jit
    def step(network, optimizer):
        optimizer.update(network, nnx.grad(lambda n: loss(n.backbone.apply(n.params(), X)))(network))

    network = Network()
    optimizer = nnx.Optimizer(network, optax.sgd(RATE), wrt=nnx.Param)
    for _ in range(STEPS):
        step(network, optimizer)
    return network.params()


def with_nnx_param():
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self):
            self.backbone = nnx.Param(MODEL)

    @nnx.jit
    def step(network, optimizer):
        optimizer.update(network, nnx.grad(lambda n: loss(n.backbone.get_value()(X)))(network))

    network = Network()
    optimizer = nnx.Optimizer(network, optax.sgd(RATE), wrt=nnx.Param)
    for _ in range(STEPS):
        step(network, optimizer)
    return network.backbone.get_value().params


@pytest.mark.parametrize("train", [with_optax, with_equinox, with_nnx_data, with_nnx_param])
def test_training(train):
    want = MODEL.params
    for _ in range(STEPS):
        gradient = jax.grad(lambda p: loss(BY_HAND(p, X)))(want)
        want = jax.tree.map(lambda w, g: w - RATE * g, want, gradient)
    with skip_if_behind_jax():
        jax.tree.map(assert_close, train(), want)
