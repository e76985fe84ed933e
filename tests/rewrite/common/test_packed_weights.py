"""Quantized weights stay packed, and give what NumPy gives on their floats."""

from functools import partial

import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from onnx2jax import core
from onnx2jax.lowering import Context, evaluate
from onnx2jax.numerics import without_surrogates
from onnx2jax.ops.quantization.gguf import FORMATS, dequantize_packed
from onnx2jax.reader.codebooks import codebook
from onnx2jax.rewrite.common import packed_weights
from onnx2jax.runtime.variant import Variant
from tests.models import assert_close, build, check, f32, integers, normal, onnxruntime, reference
from tests.targets import pretending

K, N = 72, 20


@pytest.fixture(autouse=True)
def lowered(monkeypatch):
    """Tiny weights count as large. The result lists the ops of the programs that are made."""
    monkeypatch.setattr(packed_weights, "_LARGE_WEIGHT", 0)
    ops, original = [], Variant.__init__

    def noting(self, graph, target, context):
        original(self, graph, target, context)
        ops.extend(node.op for node in without_surrogates(graph).all_nodes())

    monkeypatch.setattr(Variant, "__init__", noting)
    return ops


def is_packed(ops):
    return any(isinstance(op, core.PackedDot) for op in ops) and not any(
        isinstance(op, core.Dot) for op in ops
    )


def octets(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def fields(packed, bits):
    stream = np.unpackbits(packed.reshape(N, -1), axis=1, bitorder="little")
    return stream[:, : stream.shape[1] // bits * bits].reshape(N, -1, bits) @ 2 ** np.arange(bits)


def n_bits(bits=4, block=16, zeros=False, groups=False, depth=K):
    """The text of a MatMulNBits, its constants, and its matrix."""
    blocks, index = -(-depth // block), np.arange(depth) // block
    constants, zero = {"b": octets(N, blocks, block * bits // 8), "s": normal(N, blocks)}, 2 ** (bits - 1)
    if groups:
        constants["g"] = index = integers(0, blocks, depth, dtype=np.int32)
    if zeros:
        constants["z"] = octets(N, -(-blocks * bits // 8))
        zero = fields(constants["z"], bits)[:, index]
    matrix = (fields(constants["b"], bits)[:, :depth] - zero) * constants["s"][:, index]
    inputs = ", ".join(name if name in constants else '""' for name in "bszg")
    attributes = f"K={depth}, N={N}, block_size={block}, bits={bits}"
    return f"y = com.microsoft.MatMulNBits<{attributes}>(x, {inputs})", constants, matrix.T


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (1, {}),
        (3, {"zeros": True}),
        (5, {"zeros": True, "block": 128}),
        (1, {"bits": 2, "block": 32, "zeros": True}),
        (1, {"bits": 3}),
        (1, {"bits": 8, "block": 64}),
        (1, {"zeros": True, "groups": True}),
        (5, {"groups": True}),
        (0, {}),
    ],
    ids=str,
)
def test_n_bits(rows, options, lowered):
    (body, constants, matrix), x = n_bits(**options), normal(1, rows, K)
    check(body, {"x": x}, constants, want=x @ matrix)
    assert is_packed(lowered)


@pytest.mark.parametrize(("bits", "is_moved"), [(2, True), (3, False), (4, True), (8, True)])
@pytest.mark.parametrize("kernels", [False, True])
def test_whole_blocks_of_n_bits_become_words_as_they_lie(bits, is_moved, kernels, lowered):
    (body, constants, matrix), x = n_bits(bits, 32, zeros=True, depth=256), normal(2, 256)
    model = onnx2jax.load(build(body, {"x": x}, constants), kernels=kernels)
    for y in (model(x), jax.jit(lambda model, x: model(x))(model, x)):
        assert_close(y / 2**bits, f32(x @ matrix) / 2**bits, 1e-4)
    assert {type(op) for op in lowered} & {core.Words, core.Pack} == {core.Words if is_moved else core.Pack}


@pytest.mark.parametrize(("rows", "transposed"), [(1, 1), (4, 0)])
def test_bnb4(rows, transposed, lowered):
    """Its blocks straddle the rows. ONNX Runtime gives the matrix, but on a CPU it ignores transB=0."""
    body = "y = com.microsoft.MatMulBnb4<K=48, N=48, block_size=32, quant_type=1, transB={}>(x, b, s)"
    constants, x, eye = {"b": octets(48 * 24), "s": normal(72)}, normal(rows, 48), {"x": f32(np.eye(48))}
    (matrix,) = onnxruntime(build(body.format(1), eye, constants), eye)
    check(body.format(transposed), {"x": x}, constants, want=x @ (matrix if transposed else matrix.T))
    assert is_packed(lowered)


def quantized(dtype, shape, scales, zeros=True):
    def codes(*size):
        low, high = core.dtypes.finite_range(np.dtype(dtype))
        return integers(low, high + 1, *size, dtype=dtype)

    return {"q": codes(*shape), "s": normal(*scales)} | ({"z": codes(*scales)} if zeros else {})


def dequantized(attributes, constants):
    return f"w = DequantizeLinear<{attributes}>({', '.join(constants)})"


@pytest.mark.parametrize(
    ("dtype", "shape", "attributes", "scales", "use"),
    [
        (np.int8, (K, N), "axis=1", (N,), "y = MatMul(x, w)"),
        (np.uint8, (N, K), "axis=0", (), "y = Gemm<transB=1>(x, w)"),
        (np.int8, (K, N), "axis=0", (K,), "y = MatMul(x, w)"),
        (np.int8, (1, K, N), "axis=-1", (N,), "y = MatMul(x, w)"),
        (ml_dtypes.int4, (K, N), "axis=0, block_size=32", (3, N), "y = MatMul(x, w)"),
        (ml_dtypes.uint4, (K, N), "axis=0, block_size=10", (8, N), "y = MatMul(x, w)"),
        (ml_dtypes.uint4, (K, N), "axis=1, block_size=8", (K, 3), "y = MatMul(x, w)"),
        (ml_dtypes.int4, (N, K), "axis=1, block_size=16", (N, 5), "y = Gemm<transB=1>(w, x)"),
        (
            ml_dtypes.int4,
            (N * 3, 24),
            "axis=0",
            (N * 3,),
            f"n = Constant<value_ints=[{N}, {K}]>() m = Reshape(w, n) t = Transpose(m) y = MatMul(x, t)",
        ),
        (ml_dtypes.float4_e2m1fn, (K, N), "axis=0, block_size=16", (5, N), "y = MatMul(x, w)"),
        (ml_dtypes.float8_e4m3fn, (K, N), "axis=1", (N,), "y = MatMul(x, w)"),
    ],
)
def test_dequantize_linear(dtype, shape, attributes, scales, use, lowered):
    constants = quantized(dtype, shape, scales, zeros=core.dtypes.is_integer(np.dtype(dtype)))
    body = f"{dequantized(attributes, constants)} {use}"
    check(body, {"x": normal(1, K)}, constants, want=reference, opset=23)
    assert is_packed(lowered)


def test_a_weight_whose_blocks_a_reshape_mixes_is_prepared_as_floats(lowered):
    constants = quantized(np.int8, (N, K), (K,))
    use = f"n = Constant<value_ints=[{K}, {N}]>() m = Reshape(w, n) y = MatMul(x, m)"
    check(f"{dequantized('axis=1', constants)} {use}", {"x": normal(1, K)}, constants, want=reference)
    assert not is_packed(lowered)


def gguf(name, rows):
    """The text that decodes it, its constants, and its matrix. No byte makes a scale infinite or tiny."""
    width = max(FORMATS[name].elements, 128)
    payload = octets(rows * width // FORMATS[name].elements, sum(FORMATS[name].fields))
    if name == "gguf:mxfp4":
        payload[:, 0] = integers(120, 130, len(payload))
    else:
        ends = np.cumsum(FORMATS[name].fields)
        for end, length in zip(ends, FORMATS[name].fields, strict=True):
            payload[:, end - 1] = payload[:, end - 1] & 0x83 | 0x38 if length <= 4 else payload[:, end - 1]
    payload[:, -1] = payload[:, -1] & 0x0F | 0x30 if name == "gguf:iq1_m" else payload[:, -1]
    body, constants = (
        f'w = DequantizePacked<format="{name}", shape=[{rows}, {width}]>(p)',
        {"p": payload.ravel()},
    )
    return body, constants, reference(build(body, {}, constants, outputs="w", opset=29), {})[0]


@pytest.mark.parametrize("name", ["gguf:q1_0", "gguf:q4_k", "gguf:q6_k", "gguf:iq1_s"])
def test_gguf_blocks(name, lowered):
    body, constants, matrix = gguf(name, 8)
    x = normal(1, matrix.shape[1])
    check(f"{body} y = Gemm<transB=1>(x, w)", {"x": x}, constants, want=x @ matrix.T, opset=29)
    assert is_packed(lowered)


@pytest.mark.parametrize("name", FORMATS)
def test_the_codes_of_a_gguf_format_fit_the_bits_that_it_claims(name):
    layout = FORMATS[name]
    payload = core.apply(core.Weight("p", core.TensorType(np.dtype(np.uint8), (64 * sum(layout.fields),))))
    y = dequantize_packed(payload, format=name, shape=[64, layout.elements], codebook=codebook(name))
    codes, meaning = y.inputs[0], y.op.meaning
    (found,) = jax.jit(partial(evaluate, core.Graph((payload,), (codes,)), Context()))(
        [octets(*payload.shape)]
    )
    assert set(np.unique(np.float64(found) - meaning.least)) <= set(range(2**meaning.bits))


@pytest.mark.parametrize(
    ("attributes", "scales", "axis"),
    [
        ("axis=0", (), 0),
        ("axis=0", (K,), 0),
        ("axis=0, block_size=16", (5, N), 0),
        ("axis=0, block_size=16", (5, N), 1),
    ],
)
def test_a_table_is_dequantized_after_the_lookup(attributes, scales, axis):
    constants, index = quantized(np.int8, (K, N), scales), np.array([[3, -1], [17, 0]])
    body = f"{dequantized(attributes, constants)} y = Gather<axis={axis}>(w, i)"
    model = check(body, {"i": index}, constants, want=reference)
    assert held(model) < 2 * K * N
    assert np.isnan(jax.jit(model)(index + 2 * K)).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_a_lookup_in_gguf_blocks(axis):
    (body, constants, matrix), index = gguf("gguf:q4_1", 16), np.array([3, -1, 9])
    model = check(
        f"{body} y = Gather<axis={axis}>(w, i)",
        {"i": index},
        constants,
        want=matrix.take(index, axis),
        opset=29,
    )
    assert held(model) < 2.5 * constants["p"].size


def held(model):
    return sum(x.nbytes for x in jax.tree.leaves(model.frozen()))


def test_a_frozen_model_holds_packed_weights_and_runs_on_them(lowered):
    (body, constants, matrix), x = n_bits(block=32), normal(4, K)
    model = onnx2jax.load(build(body, {"x": x}, constants))
    assert held(model) <= 2 * sum(x.nbytes for x in constants.values()) + 4  # a scalar marks it as frozen
    params, buffers, prepared = model.frozen().tree_flatten()[0]
    blank = onnx2jax.Model(model._program, params, jax.tree.map(np.zeros_like, buffers), prepared)
    assert_close(jax.jit(lambda model, x: model(x))(blank, x), x @ matrix)
    assert_close(model.padded(onnx2jax.Padded(x, {0: 3})).crop(), x[:3] @ matrix)
    assert is_packed(lowered)


def test_a_product_inside_a_loop(lowered):
    constants, x = quantized(np.int8, (K, N), (N,)), normal(3, 1, K)
    body = "body = step (float[1, 72] row) => (float[1, 20] out) { out = MatMul(row, w) }"
    loop = f"y = Scan<num_scan_inputs=1, {body}>(x)"
    matrix = (np.float64(constants["q"]) - constants["z"]) * constants["s"]
    check(f"{dequantized('axis=1', constants)} {loop}", {"x": x}, constants, want=x @ matrix, symbolic=False)
    assert is_packed(lowered)


def test_a_gpu_keeps_them_packed_too(lowered):
    (body, constants, matrix), x = n_bits(zeros=True), normal(1, K)
    with pretending("gpu"):
        check(body, {"x": x}, constants, want=x @ matrix)
    assert is_packed(lowered)


def test_without_rewrites(lowered):
    (body, constants, matrix), x = n_bits(), normal(1, K)
    assert_close(onnx2jax.load(build(body, {"x": x}, constants), optimize=False)(x), x @ matrix)
    assert not is_packed(lowered)


def test_16_bits(lowered):
    (body, constants, matrix), x = n_bits(), normal(1, K, dtype=np.float16)
    check(body, {"x": x}, constants | {"s": constants["s"].astype(np.float16)}, tolerance=2e-3)
    model = onnx2jax.load(build(body, {"x": f32(x)}, constants), dtype=ml_dtypes.bfloat16)
    assert_close(model(f32(x)), f32(x.astype(ml_dtypes.bfloat16)) @ matrix, 1e-2)
    assert is_packed(lowered)


def test_gradients_reach_the_input_and_trainable_scales():
    constants, x, direction = quantized(np.int8, (K, N), (N,)), normal(1, K), normal(1, N)
    body = f"{dequantized('axis=1', constants)} y = MatMul(x, w)"
    model = onnx2jax.load(build(body, {"x": x}, constants), trainable=lambda name: True)
    by_params, by_x = jax.grad(lambda p, x: (model.apply(p, x) * direction).sum(), (0, 1))(model.params, x)
    steps = np.float64(constants["q"]) - constants["z"]
    assert_close(by_x, direction @ (steps * constants["s"]).T)
    assert_close(by_params["s"], (x @ steps * direction)[0])
