"""Checks that need several devices, which JAX fixes when it starts. `test_sharding.py` runs them."""

import sys
import tempfile
from functools import cache, partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import onnx2jax
from tests.models import assert_close, build, integers, normal, onnxruntime

COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")


gradient = jax.jit(jax.grad(lambda model, x: (model(x) ** 2).sum()))


def loaded(proto, x):
    """The model, its input, and the right output."""
    return onnx2jax.load(proto), x, *onnxruntime(proto, {"x": x})


@cache
def conv_net():
    x = normal(4, 4, 8, 8)
    body = """
        a = Conv<pads=[1,1,1,1]>(x, dense) b = Relu(a) c = Conv<group=4, pads=[1,1,1,1]>(b, depthwise)
        d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) e = ConvTranspose<strides=[2,2]>(d, dense)
        f = Resize<mode="linear">(e, "", scales) g = GlobalAveragePool(f) h = Flatten(g) i = Gemm(h, head)
        y = Softmax(i)
    """
    weights = {"dense": normal(4, 4, 3, 3) / 6, "depthwise": normal(4, 1, 3, 3) / 3, "head": normal(4, 8)}
    return loaded(build(body, {"x": x}, {**weights, "scales": np.float32([1, 1, 2, 2])}), x)


@cache
def long_attention():
    x = integers(0, 16, 4, 1024, dtype=np.int32)
    body = """
        e = Gather(table, x) q = MatMul(e, w)
        y = Attention<is_causal=1, q_num_heads=2, kv_num_heads=2>(q, e, e)
    """
    return loaded(build(body, {"x": x}, {"table": normal(16, 8), "w": normal(8, 8)}, opset=23), x)


@cache
def recurrent_net():
    x = normal(4, 3, 2)
    body = """
        t = Transpose<perm=[1,0,2]>(x) all, h = GRU<hidden_size=4>(t, w, r) last = Squeeze(h, axes)
        total = ReduceSum<keepdims=0>(r) never = Greater(total, total)
        y = If<
            then_branch = a () => (u) { s = Shape(last) u = ConstantOfShape(s) },
            else_branch = b () => (v) { v = Neg(last) }
        >(never)
    """
    return loaded(build(body, {"x": x}, {"w": normal(1, 12, 2), "r": normal(1, 12, 4), "axes": [0]}), x)


def assert_split(y, want):
    assert y.addressable_shards[0].data.shape == (len(want) // jax.device_count(), *want.shape[1:])
    for shard in y.addressable_shards:
        assert_close(shard.data, want[shard.index], 1e-4)


def batch_stays_sharded(mesh):
    for model, x, want in (conv_net(), long_attention(), recurrent_net()):
        batch = jax.device_put(x, NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
        compiled = model.lower(batch).compile()
        assert_split(compiled(model, batch), want)
        # The devices share only whether an index was out of range.
        lines = [x for x in compiled.as_text().splitlines() if "pred[] all-reduce(" not in x]
        assert not [x for x in lines for name in COLLECTIVES if f" {name}(" in x]
    assert_split(model(batch), want)


def weights_take_any_sharding(mesh):
    model, x, want = conv_net()
    specs = {"dense": ("model", "data"), "depthwise": ("model",), "head": (None, ("data", "model"))}
    shardings = {name: NamedSharding(mesh, PartitionSpec(*spec)) for name, spec in specs.items()}
    sharded = model.with_params(jax.device_put(model.params, shardings))
    batch = jax.device_put(x, NamedSharding(mesh, PartitionSpec("data")))
    assert_close(sharded(x), want)
    with jax.set_mesh(mesh):
        got = gradient(sharded, batch)
    jax.tree.map(partial(assert_close, tolerance=1e-4), got, gradient(model, x))


def runs_inside_shard_map(mesh):
    whole, rows = PartitionSpec(), PartitionSpec(mesh.axis_names)
    mapped = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=(whole, rows), out_specs=whole))
    for model, x, _ in (conv_net(), recurrent_net()):
        got = mapped(model, jax.device_put(x, NamedSharding(mesh, rows)))
        jax.tree.map(partial(assert_close, tolerance=1e-4), got, gradient(model, x))


def maps_over_a_sharded_axis(mesh):
    model, x, want = conv_net()
    batch = jax.device_put(x[:, None], NamedSharding(mesh, PartitionSpec(mesh.axis_names)))
    assert_split(jax.vmap(model)(batch), want[:, None])


def a_committed_input_keeps_its_device():
    model, x, want = conv_net()
    for device in (*jax.devices()[::-1], *jax.devices()):
        for rows in (len(x), 2, 3):  # the last size runs in a bucket
            y = model(jax.device_put(x[:rows], device))
            assert y.devices() == {device}
            assert_close(y, want[:rows], 1e-4)


def a_mesh_leaves_nothing_behind(mesh):
    model, x, want = conv_net()
    with jax.set_mesh(mesh):
        for rows in (1, 2, 3, 4):
            assert_close(model(x[:rows]), want[:rows], 1e-4)
    assert_close(model(jax.device_put(x, jax.devices()[1])), want, 1e-4)


def one_process():
    jax.config.update("jax_num_cpu_devices", 4)
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind))
        batch_stays_sharded(mesh)
        weights_take_any_sharding(mesh)
        a_mesh_leaves_nothing_behind(mesh)
    a_committed_input_keeps_its_device()
    maps_over_a_sharded_axis(mesh)
    runs_inside_shard_map(mesh)


def one_of_two_processes(address, rank):
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, initialization_timeout=120
    )
    x, table = integers(0, 4, 2, 3, dtype=np.int16), normal(4, 2)
    model = onnx2jax.load(
        build("e = Gather(table, x) y = Tanh(e)", {"x": x.astype(np.int64)}, {"table": table})
    )
    mesh = jax.make_mesh((2,), ("data",))
    rows = NamedSharding(mesh, PartitionSpec("data"))
    batch = jax.make_array_from_callback(x.shape, rows, lambda index: x[index])
    assert_split(model(batch), np.tanh(table[x]))

    want = gradient(model, x).params["table"]
    with jax.set_mesh(mesh):
        assert_close(gradient(model, batch).params["table"], want)

    sharded = model.with_params(
        {"table": jax.make_array_from_callback(table.shape, rows, lambda i: table[i])}
    )
    assert_split(sharded(batch), np.tanh(table[x]))
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.raises(onnx2jax.InputError, match="process_allgather"),
    ):
        sharded.save(f"{folder}/model.onnx")


if __name__ == "__main__":
    jax.config.update("jax_disable_most_optimizations", True)  # compiles sooner
    one_of_two_processes(*sys.argv[1:]) if sys.argv[1:] else one_process()
