"""Large batches that go through their layers in parts. The tests count small tensors as large."""

import pytest

from onnx2jax import core
from onnx2jax.rewrite.kernels import batches
from tests.kernels.harness import WIDTHS, agree, on_each
from tests.kernels.test_networks import Network
from tests.rewrite.graphs import tensor, weight


def transformer_layer(x, mask):
    def heads(name):
        return core.transpose(core.reshape(x @ weight(name, 16, 16) / 4, (4, 64, 2, 8)), (0, 2, 1, 3))

    q, k, v = map(heads, "qkv")
    mixed = core.softmax(q @ core.transpose(k, (0, 1, 3, 2)) + mask, -1) @ v
    joined = core.reshape(core.transpose(mixed, (0, 2, 1, 3)), x.shape)
    return core.unary("tanh", (x + joined) @ weight("up", 16, 128) / 4)


@on_each(WIDTHS[:1])
@pytest.mark.parametrize("is_first_layer_used", [False, True])
def test_a_run_starts_where_it_copies_the_least(processor, is_first_layer_used, monkeypatch):
    monkeypatch.setattr(batches, "LARGE", 2**16)
    before = core.unary("tanh", tensor(4, 64, 8) @ weight("first", 8, 16))
    outputs = transformer_layer(before, tensor(4, 1, 1, 64)), *[before] * is_first_layer_used
    (loop,) = agree(processor, *outputs).nodes_of(core.Scan)
    width = 16 if is_first_layer_used else 8
    assert {x.shape for x in loop.inputs[: loop.op.scanned]} == {(2, 2, 64, width), (2, 2, 1, 1, 64)}


@on_each(WIDTHS[:1])
def test_a_product_of_few_rows_stays_before_the_run(processor, monkeypatch):
    monkeypatch.setattr(batches, "LARGE", 2**16)
    x = core.reshape(tensor(4, 8) @ weight("first", 8, 1024) / 4, (4, 64, 16))
    (loop,) = agree(processor, transformer_layer(x, tensor(4, 1, 1, 64))).nodes_of(core.Scan)
    assert (2, 2, 64, 16) in {x.shape for x in loop.inputs[: loop.op.scanned]}


@on_each(WIDTHS[:1])
@pytest.mark.parametrize("is_whole", [False, True])
def test_random_networks_in_parts(processor, is_whole, rng, monkeypatch):
    network = next(x for x in iter(lambda: Network(rng, is_whole), None) if x.values[0].shape[0] > 1)
    sizes = sorted(4 * x.size for x in network.values)
    for name, value in {"LARGE": sizes[len(sizes) // 2] - 1, "_MIN_ROWS": 1, "_MIN_PRODUCTS": 1}.items():
        monkeypatch.setattr(batches, name, value)
    agree(processor, *network.outputs, given=network.given, tolerance=0 if is_whole else 1e-4)
