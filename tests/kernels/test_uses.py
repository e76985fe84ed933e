"""Which uses of a model get kernels. All give the results of XLA alone."""

import gc
import weakref
from functools import partial
from unittest.mock import Mock, create_autospec

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime import executable
from onnx2jax.runtime.variant import Variant
from onnx2jax.runtime.weights import Weights
from tests.kernels.harness import needs_kernels
from tests.models import assert_close, build, normal, onnxruntime
from tests.padded import check_padded, in_buckets

pytestmark = needs_kernels
ATTENTION = """q = MatMul(x, a) k = MatMul(x, b) t = Transpose<perm=[0,2,1]>(k) s = MatMul(q, t)
    p = Softmax(s) h = MatMul(p, x) g = Add(h, c) y = Relu(g)"""
IMAGES = """a = Conv<pads=[1,1,1,1]>(x, k) b = Relu(a) c = Conv(b, p) d = Add(c, b) e = Conv<group=16>(d, w)
    y = Conv(e, p)"""


def attention(**options):
    x, weights = normal(2, 40, 32), {"a": normal(32, 32) / 8, "b": normal(32, 32) / 8, "c": normal(32)}
    proto = build(ATTENTION, {"x": x}, weights)
    return proto, onnx2jax.load(proto, **options), x


def images(*shape):
    weights = {"k": normal(16, 3, 3, 3) / 4, "p": normal(16, 16, 1, 1) / 4, "w": normal(16, 1, 3, 3) / 3}
    return build(IMAGES, {"x": (x := normal(*shape))}, weights), x


def has_kernels(function, *arguments):
    return "onnx2jax_kernel" in jax.jit(function).lower(*arguments).as_text()


def call(model, x):
    return model(x)


USES = {
    "closed over": lambda model, x: (model.__call__, x),
    "mapped": lambda model, x: (jax.vmap(model), np.stack([x, -x])),
    "scanned": lambda model, x: (partial(jax.lax.map, model), np.stack([x, -x])),
    "frozen": lambda model, x: (call, model.frozen(x), x),
    "padded": lambda model, x: (lambda x: model.padded(onnx2jax.Padded(x, {1: 17})).data, x),
}


@pytest.mark.parametrize("use", USES)
def test_inference_under_a_trace_has_kernels(use):
    proto, model, x = attention()
    (fast, *given), (plain, *others) = USES[use](model, x), USES[use](onnx2jax.load(proto, kernels=False), x)
    assert has_kernels(fast, *given) and not has_kernels(plain, *others)
    assert_close(jax.jit(fast)(*given), jax.jit(plain)(*others), 1e-4)


def test_derivatives_exports_and_lowered_programs_have_none():
    proto, model, x = attention()
    model(x)
    gradient, plain = (
        jax.grad(lambda x, m=m: m(x).sum()) for m in (model, onnx2jax.load(proto, kernels=False))
    )
    assert not has_kernels(gradient, x)
    assert_close(gradient(x), plain(x))
    assert_close(jax.grad(lambda x: jax.jit(model.__call__)(x).sum())(x), plain(x), 1e-4)
    for text in (model.lower(x).as_text(), model.frozen(x).lower(x).as_text()):
        assert "onnx2jax_kernel" not in text
    exported = jax.export.export(jax.jit(model.__call__))(x)
    assert "custom_call" not in exported.mlir_module()
    assert_close(exported.call(x), model(x), 1e-4)


def test_mapped_weights_give_each_models_result():
    _, model, x = attention()
    models = [model.frozen(x), model.with_params(jax.tree.map(np.negative, model.params)).frozen(x)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *models)
    assert_close(jax.vmap(call, (0, None))(stacked, x), np.stack([each(x) for each in models]), 1e-4)


def test_a_trace_does_not_keep_a_deleted_models_weights():
    _, model, x = attention()
    jax.jit(lambda x, model=model: model(x))(x).block_until_ready()
    weights = weakref.ref(model._weights)
    del model
    gc.collect()
    assert weights() is None


@pytest.mark.parametrize("length", [1, 7, 33, 64])
def test_padding_that_a_kernel_skips_changes_no_result(length):
    proto, _, x = attention()
    check_padded(proto, {"x": normal(2, length, x.shape[-1])}, {"x": {0: 3, 1: 64}}, 1e-4)


@pytest.mark.parametrize("shape", [(1, 3, 5, 21), (2, 3, 20, 4)])
def test_padded_images(shape):
    proto, x = images(*shape)
    check_padded(proto, {"x": x}, {"x": {0: 3, 2: 24, 3: 21}}, 1e-4)
    assert_close(in_buckets(onnx2jax.load(proto), {"x": x})[0][0], onnxruntime(proto, {"x": x})[0], 1e-4)


def test_a_large_batch_goes_through_in_parts():
    proto, x = images(12, 3, 96, 96)
    model = onnx2jax.load(proto)
    assert "stablehlo.while" in jax.jit(model.__call__).lower(x).as_text()
    assert_close(model(x), onnxruntime(proto, {"x": x})[0], 1e-4)


@pytest.mark.parametrize("fill", [0, 1])
def test_a_pad_before_a_convolution(fill):
    x, weights = normal(1, 16, 9, 9), {"pads": [0, 0, 1, 0, 0, 0, 2, 1], "fill": np.float32(fill)}
    text = "p = Pad(x, pads, fill) y = Conv<strides=[2,2], pads=[0,1,0,0]>(p, k)"
    proto = build(text, {"x": x}, {**weights, "k": normal(16, 16, 3, 3)})
    assert_close(onnx2jax.load(proto)(x), onnxruntime(proto, {"x": x})[0], 1e-4)


def test_a_transposed_convolution_with_few_channels():
    x = normal(1, 16, 9, 11)
    proto = build(
        "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1]>(x, k)", {"x": x}, {"k": normal(16, 2, 4, 3)}
    )
    assert_close(onnx2jax.load(proto)(x), onnxruntime(proto, {"x": x})[0], 1e-4)


@pytest.mark.parametrize("dtype", [None, np.float32])
def test_a_float16_file(dtype):
    x, w, b = (array.astype(np.float16) for array in (normal(40, 64), normal(64, 300) / 8, normal(300)))
    model = onnx2jax.load(build("h = MatMul(x, w) y = Add(h, b)", {"x": x}, {"w": w, "b": b}), dtype=dtype)
    assert has_kernels(model.__call__, x) == (dtype is None)
    assert_close(model(x), np.float32(x) @ np.float32(w) + b, 1e-5 if dtype else 1e-3)
    assert np.array_equal(model.params["w"], w)


def test_quantized_layers_in_a_row():
    rng, s, z = np.random.default_rng(0), "scale, zero", "scale, centre"
    weights = {"scale": np.float32(1 / 64), "zero": np.uint8(100), "centre": np.int8(0)}
    weights |= {
        x: rng.integers(-9, 9, shape, np.int8) for x, shape in (("k", (16, 16, 3, 3)), ("w", (20, 20)))
    }
    text = f"""a = QLinearConv<pads=[1,1,1,1]>(x, {s}, k, {z}, {s}) b = QLinearConv(a, {s}, k, {z}, {s})
        c = QLinearMatMul(b, {s}, w, {z}, {s}) y = QLinearMatMul(c, {s}, w, {z}, {s})"""
    x = rng.integers(80, 120, (1, 16, 22, 22), np.uint8)
    proto = build(text, {"x": x}, weights)
    assert_close(onnx2jax.load(proto)(x), onnxruntime(proto, {"x": x})[0])
    check_padded(proto, {"x": x}, {"x": {0: 2, 2: 30}}, 0)


@pytest.mark.parametrize(("limit", "first"), [(2**10, "pack"), (2**20, "order")])
def test_llvm_starts_before_the_packing_unless_a_weight_is_large(limit, first, monkeypatch):
    events = Mock()
    for name, owner, method in (("pack", Weights, "prepared"), ("order", Variant, "order_kernels")):
        spy = create_autospec(getattr(owner, method), side_effect=getattr(owner, method))
        events.attach_mock(spy, name)
        monkeypatch.setattr(owner, method, spy)
    monkeypatch.setattr(executable, "_LARGE_PACKING", limit)
    proto, model, x = attention(buckets=False)
    assert_close(model(x), onnxruntime(proto, {"x": x})[0], 1e-4)
    assert events.mock_calls[0][0] == first
