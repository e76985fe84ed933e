import jax
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import UnsupportedError
from tests.models import assert_close, build, f32, integers, normal, onnxruntime

X, WIDE = normal(4, 4), normal(4, 6)


def adapted(model, pattern="w"):
    model = model.with_lora([pattern], rank=2, alpha=6, rng_key=jax.random.key(0))
    return model.with_params({name: normal(*w.shape) for name, w in model.params.items()})


@pytest.mark.parametrize(
    ("body", "x", "w"),
    [
        ("y = MatMul(x, w)", X, WIDE[None]),
        ("y = MatMul(w, x)", X, WIDE.T),
        ("y = Gemm<alpha=0.5, transA=1, transB=1>(x, w)", X, WIDE.T),
        ("t = Transpose(w) y = Gemm<transA=1, transB=1>(t, x)", X, WIDE.T),
        ("h = MatMul(x, w) t = Transpose(w) y = MatMul(h, t)", X, WIDE),
        ("h = MatMul(x, w) g = Transpose(h) y = MatMul(w, g)", X, WIDE),
        ("t = Transpose<perm=[2,0,1]>(w) r = Reshape(t, shape) y = MatMul(x, r)", X, normal(2, 3, 4)),
        ("y = Conv<group=2, strides=[2]>(x, w)", normal(2, 4, 7), normal(6, 2, 3)),
        ("t = Transpose<perm=[1,2,0]>(w) y = Conv(x, t)", normal(2, 4, 7), normal(3, 6, 4)),
    ],
)
def test_the_saved_file_has_the_base_graph_and_the_adapted_results(tmp_path, body, x, w):
    proto = build(body, {"x": x}, {"w": w, "shape": [4, 6]})
    model = adapted(base := onnx2jax.load(proto))
    model.merged().save(path := tmp_path / "merged.onnx")
    assert [x.op_type for x in onnx.load(path).graph.node] == [x.op_type for x in proto.graph.node]
    assert model.merged().params.keys() == base.params.keys()
    assert_close(*onnxruntime(path, {"x": x}), model(x), 1e-4)


def test_stacked_adapters_a_cut_and_a_trace():
    proto = build("h = MatMul(x, w) y = MatMul(h, v)", {"x": X}, {"w": normal(4, 4), "v": WIDE})
    model = adapted(adapted(adapted(onnx2jax.load(proto)), "v"))
    assert_close(jax.jit(lambda m: m.merged()(X))(model), model(X), 1e-4)
    part = model.cut(outputs=["h"])
    assert_close(part.merged()(X), part(X), 1e-4)
    assert_close(part.merged().merged()(X), part(X), 1e-4)


@pytest.mark.parametrize(
    ("body", "weights", "reason"),
    [
        (
            "y = com.microsoft.MatMulNBits<K=32, N=16, bits=4, block_size=16>(x, w, s)",
            {"w": integers(0, 256, 16, 2, 8, dtype=np.uint8), "s": normal(32)},
            "it is quantized",
        ),
        (
            "q = QuantizeLinear(w, s) f = DequantizeLinear(q, s) y = MatMul(x, f)",
            {"w": normal(32, 16), "s": f32(0.1)},
            "it is quantized",
        ),
        (
            "row = Gather(w, i) h = MatMul(x, w) y = Add(h, row)",
            {"w": normal(32, 16), "i": [3]},
            r"\(Gather\) also reads it",
        ),
    ],
)
def test_refusals(body, weights, reason):
    model = adapted(onnx2jax.load(build(body, {"x": normal(3, 32)}, weights)))
    with pytest.raises(UnsupportedError, match=f'"w" cannot be merged.*{reason}'):
        model.merged()
