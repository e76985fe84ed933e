"""A prepared weight takes the place of the file's, which `params` and `buffers` give back exactly."""

import gc

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.kernels.harness import needs_kernels
from tests.kernels.test_uses import call
from tests.models import assert_close, build, integers, normal, onnxruntime

pytestmark = needs_kernels


def held_once(proto, size, want, tolerance, options=None, **inputs):
    """The model after a call, which must leave it with less than 1.5 times `size` bytes."""
    gc.collect()
    before = sum(x.nbytes for x in jax.live_arrays())
    assert_close((model := onnx2jax.load(proto, **options or {}))(**inputs), want, tolerance)
    gc.collect()
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 1.5 * size
    return model


@pytest.mark.parametrize("rows", [4096, 4101])
def test_a_tied_embedding_is_held_once(rows):
    ids, table = np.array([[0, 17, -1, rows - 6, rows - 17, rows - 70]]), normal(rows, 256) / 16
    proto = build("e = Gather(w, ids) t = Transpose(w) y = MatMul(e, t)", {"ids": ids}, {"w": table})
    model = held_once(proto, table.nbytes, table[ids] @ table.T, 1e-5, ids=ids)
    assert np.array_equal(model.params["w"], table)
    with pytest.raises(onnx2jax.InputError, match="out of range"):
        model(ids + 6)


@pytest.mark.parametrize(("groups", "channels"), [(1, 128), (2, 140)])
def test_a_large_kernel_before_a_batch_norm_is_held_once(groups, channels):
    x, kernel = normal(1, 128, 5, 5), normal(channels, 128 // groups, 3, 3) / 32
    vectors = {name: normal(channels) for name in "cgbm"} | {"v": normal(channels) ** 2 + 1}
    body = f"h = Conv<group={groups}>(x, k, c) n = BatchNormalization(h, g, b, m, v) y = Relu(n)"
    proto = build(body, {"x": x}, {"k": kernel} | vectors, symbolic=False)
    model = held_once(proto, kernel.nbytes, onnxruntime(proto, {"x": x})[0], 1e-4, x=x)
    assert np.array_equal(model.params["k"], kernel)
    program = jax.jit(call).lower(model.frozen(), x).compile()
    assert "onnx2jax_kernel" in program.as_text()
    assert program.memory_analysis().temp_size_in_bytes < kernel.nbytes / 2  # it packs no weight


@pytest.mark.parametrize(("bits", "columns"), [(2, 256), (4, 256), (4, 261), (8, 256)])
def test_a_quantized_weight_is_held_once(bits, columns):
    x, scales = normal(3, 512), normal(columns, 16) / 2**bits / 16
    codes = integers(0, 256, columns, 16, 4 * bits, dtype=np.uint8)
    body = f"y = com.microsoft.MatMulNBits<K=512, N={columns}, block_size=32, bits={bits}>(x, b, s)"
    (want,) = onnxruntime(proto := build(body, {"x": x}, {"b": codes, "s": scales}), {"x": x})
    model = held_once(proto, codes.nbytes + scales.nbytes, want, 1e-4, x=x)
    assert model.buffers["b"].dtype == np.uint8
    assert np.array_equal(model.buffers["b"], codes) and np.array_equal(model.buffers["s"], scales)
    assert_close(jax.jit(call)(model, x), want, 1e-4)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("rows", [512, 500])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_the_codes_of_a_dequantized_weight_are_held_once(dtype, rows, kernels):
    limits = ml_dtypes.iinfo(dtype)
    x, scales = normal(3, rows), normal(260) / limits.max / 16
    codes = integers(limits.min, limits.max + 1, rows, 260, dtype=dtype)
    proto = build("w = DequantizeLinear<axis=1>(b, s) y = MatMul(x, w)", {"x": x}, {"b": codes, "s": scales})
    want = x @ (codes.astype(np.float32) * scales)
    model = held_once(proto, codes.size * limits.bits // 8, want, 1e-4, {"kernels": kernels}, x=x)
    assert np.array_equal(model.buffers["b"], codes.astype(np.int32)) and model.buffers["b"].itemsize == 1
    assert_close(jax.jit(call)(model, x), want, 1e-4)


def test_equal_layers_are_held_once():
    x, codes = normal(3, 256), {f"b{i}": integers(-128, 128, 256, 256, dtype=np.int8) for i in range(8)}
    layers = (f"w{i} = DequantizeLinear(b{i}, s) h{i + 1} = MatMul(h{i}, w{i})" for i in range(8))
    body = f"h0 = Identity(x) {' '.join(layers)} y = Identity(h8)"
    proto = build(body, {"x": x}, codes | {"s": np.float32(2**-10)})
    want = np.linalg.multi_dot([x, *(np.float32(each) / 2**10 for each in codes.values())])
    model = held_once(proto, 8 * 256 * 256, want, 1e-4, x=x)
    assert all(np.array_equal(model.buffers[name], each) for name, each in codes.items())


def test_float16_scales_come_back_exactly():
    x, codes = np.float16(normal(3, 512)), integers(0, 256, 256, 32, 8, dtype=np.uint8)
    scales = np.float16(normal(256, 32) / 256)
    scales[0, :3] = 6e-8, -0.0, 0.5
    body = "y = com.microsoft.MatMulNBits<K=512, N=256, block_size=16, bits=4>(x, b, s)"
    (want,) = onnxruntime(proto := build(body, {"x": x}, {"b": codes, "s": scales}), {"x": x})
    limit = codes.nbytes + 2.5 * scales.nbytes  # it has room for the scales in float32, but not for both
    model = held_once(proto, limit / 1.5, want, 1e-2, x=x)
    assert np.asarray(model.buffers["s"]).tobytes() == scales.tobytes()


def sliced(*spans, axis):
    """A model that multiplies by slices of one weight, its input, that weight, and the result."""
    x, w = normal(3, 128), np.ascontiguousarray(np.moveaxis(normal(384, 128), 0, axis))
    steps = (
        f"w{i} = Slice(w, a{i}, b{i}, axes) y{i} = Gemm<transB={1 - axis}>(x, w{i})"
        for i in range(len(spans))
    )
    ends = {f"{end}{i}": [n] for i, span in enumerate(spans) for end, n in zip("ab", span, strict=True)}
    body = f"{' '.join(steps)} y = Concat<axis=1>({', '.join(f'y{i}' for i in range(len(spans)))})"
    proto = build(body, {"x": x}, {"w": w, "axes": [axis]} | ends)
    return proto, x, w, onnxruntime(proto, {"x": x})[0]


@pytest.mark.parametrize("axis", [0, 1])
def test_a_weight_that_is_used_in_slices_is_held_once(axis):
    proto, x, w, want = sliced((256, 384), (0, 100), (100, 256), axis=axis)
    assert np.array_equal(held_once(proto, w.nbytes, want, 1e-4, x=x).params["w"], w)


@pytest.mark.parametrize(
    "spans", [[(0, 128), (256, 384)], [(0, 256), (128, 256)], [(0, 200), (100, 384)], [(128, 384)]], ids=str
)
def test_slices_with_a_gap_or_an_overlap_lose_nothing(spans):
    proto, x, w, want = sliced(*spans, axis=1)
    assert_close((model := onnx2jax.load(proto))(x), want, 1e-4)
    assert np.array_equal(model.params["w"], w)


def test_a_kernel_that_xla_convolves_is_held_once():
    x, kernel = normal(1, 128, 3, 3), normal(128, 128, 3, 3) / 32
    proto = build("y = Conv(x, k)", {"x": x}, {"k": kernel}, symbolic=False)
    model = held_once(proto, kernel.nbytes, onnxruntime(proto, {"x": x})[0], 1e-4, {"kernels": False}, x=x)
    assert np.array_equal(model.params["k"], kernel)
