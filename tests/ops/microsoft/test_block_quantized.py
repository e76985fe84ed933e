import jax
import ml_dtypes
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal

N, K, BLOCKS = 6, 40, 3


def octets(*shape):
    return integers(0, 256, *shape, dtype=np.uint8)


def n_bits(inputs, attributes=""):
    return f"y = com.microsoft.MatMulNBits<K={K}, N={N}, block_size=16{attributes}>({inputs})"


def weights(bits=4):
    return {"b": octets(N, BLOCKS, 2 * bits), "s": normal(N, BLOCKS)}


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_default_and_packed_zero_points(bits):
    a, constants = {"a": normal(2, 3, K)}, weights(bits)
    check(n_bits("a, b, s", f", bits={bits}"), a, constants)
    constants |= {"z": octets(N, -(-BLOCKS * bits // 8)), "bias": normal(N)}
    model = check(n_bits('a, b, s, z, "", bias', f", bits={bits}"), a, constants)
    assert list(model.params) == ["bias"]


def test_codes_that_straddle_bytes():
    a, constants = normal(2, K), weights(3)
    bits = np.unpackbits(constants["b"], bitorder="little").reshape(N, -1, 3)
    dense = (bits @ [1, 2, 4] - 4) * constants["s"].repeat(16, 1)
    check(n_bits("a, b, s", ", bits=3"), {"a": a}, constants, want=a @ dense[:, :K].T)


def test_flat_float_zero_points():
    constants = weights() | {"s": normal(N * BLOCKS), "z": normal(N * BLOCKS) + 8}
    check(n_bits("a, b, s, z"), {"a": normal(2, K)}, constants)


def test_rows_that_name_their_block():
    a, g = normal(2, K), integers(0, BLOCKS, K, dtype=np.int32)
    constants = weights(8) | {"g": g, "z": octets(N, BLOCKS)}
    check(n_bits('a, b, s, "", g'), {"a": a}, weights() | {"g": np.resize(g, 16 * BLOCKS)})
    # ONNX Runtime drops packed zero points when there is a g_idx.
    dense = (f32(constants["b"]).reshape(N, -1)[:, :K] - constants["z"][:, g]) * constants["s"][:, g]
    check(n_bits("a, b, s, z, g", ", bits=8"), {"a": a}, constants, want=a @ dense.T)


def test_float16():
    constants = weights() | {"s": normal(N, BLOCKS, dtype=np.float16)}
    check(n_bits("a, b, s"), {"a": normal(2, K, dtype=np.float16)}, constants, tolerance=2e-3)


def test_an_omitted_projection_leaves_the_bias():
    constants = {"b": octets(0, BLOCKS, 8), "s": f32([]), "bias": normal(N)}
    check(n_bits('a, b, s, "", "", bias'), {"a": normal(2, K)}, constants)


def test_gradient():
    model = onnx2jax.load(build(n_bits("a, b, s"), {"a": normal(1, K)}, weights()))
    assert_close(jax.grad(lambda a: model(a).sum())(normal(1, K))[0], model(f32(np.eye(K))).sum(1))


@pytest.mark.parametrize(
    ("attributes", "message"), [(", bits=8", "B is uint8"), (", weight_prepacked=1", "CUDA kernel's layout")]
)
def test_errors(attributes, message):
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.load(build(n_bits("a, b, s", attributes), {"a": normal(1, K)}, weights()))


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes(quant_type):
    body = f"y = com.microsoft.MatMulBnb4<K=25, N=7, block_size=16, quant_type={quant_type}>(a, b, s)"
    check(body, {"a": f32(np.eye(25))}, {"b": octets(88), "s": normal(11)}, tolerance=2e-7)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zero", ["", ", z"])
def test_gather_from_packed_bytes(bits, zero):
    body = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(d, i, s{zero})"
    constants = {"d": octets(5, 6 * bits), "s": normal(5, 3), "z": octets(5, -(-3 * bits // 8))}
    check(body, {"i": np.array([[4, -1, 0], [2, 3, -5]])}, constants)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4])
@pytest.mark.parametrize("gather_axis", [0, 1, -1])
def test_gather_from_nibbles(dtype, gather_axis):
    body = f"y = com.microsoft.GatherBlockQuantized<gather_axis={gather_axis}, block_size=16>(d, i, s, z)"
    constants = {"d": integers(0, 16, 19, 20, 18, dtype=dtype), "s": normal(19, 2, 18)}
    check(body, {"i": np.int32([17, -2, 3])}, constants | {"z": integers(0, 16, 19, 2, 18, dtype=dtype)})


def test_gather_from_float8_with_one_scale():
    constants = {"d": normal(5, 8, dtype=ml_dtypes.float8_e4m3fn), "s": f32([[0.5]])}
    check("y = com.microsoft.GatherBlockQuantized<block_size=0>(d, i, s)", {"i": np.array(3)}, constants)


def test_weights_are_dequantized_once():
    body = "y = com.microsoft.MatMulNBits<K=120, N=64, block_size=64>(a, b, s)"
    a = normal(2, 120)
    model = check(body, {"a": a}, {"b": octets(64, 2, 32), "s": normal(64, 2)})
    assert "multiply" not in model.frozen().lower(a).as_text()
