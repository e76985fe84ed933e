import numpy as np
import onnx
import pytest
from onnxruntime import quantization

import onnx2jax
from tests.models import assert_close, build, check, f32, integers, normal, onnxruntime, reference

EVERY_CODE = np.arange(256).reshape(1, 4, 8, 8)


def parameters(dtype, sx=0.03137, sy=0.04793):
    zx, zw, zy = (dtype(np.iinfo(dtype).min + zero) for zero in (120, 90, 101))
    return {"sx": f32(sx), "zx": zx, "sw": f32(0.01771), "zw": zw, "sy": f32(sy), "zy": zy}


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(x, sx, zx, w, sw, zw, sy, zy)",
        "QLinearMul(x, sx, zx, w, sw, zw, sy, zy)",
        'QLinearSigmoid(x, sx, zx, sy, "")',
        "QLinearLeakyRelu<alpha=0.3>(x, sx, zx, sy, zy)",
        "QLinearConcat<axis=-1>(sy, zy, x, sx, zx, w, sw, zw)",
        "QLinearWhere(c, x, sx, zx, w, sw, zw, sy, zy)",
        "QLinearGlobalAveragePool(x, sx, zx, sy, zy)",
        "QLinearGlobalAveragePool<channels_last=1>(x, sx, zx, sy, zy)",
        "QLinearAveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0]>(x, sx, zx, sy, zy)",
        "QLinearAveragePool<kernel_shape=[3,3], channels_last=1>(x, sx, zx, sy, zy)",
        "QLinearAveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x, sx, zx, sy, zy)",
    ],
)
def test_against_onnxruntime(call, dtype):
    constants = parameters(dtype) | {"w": integers(0, 256, 1, 4, 8, 1, dtype=dtype), "c": normal(8) > 0}
    check(f"y = com.microsoft.{call}", {"x": EVERY_CODE.astype(dtype)}, constants)


@pytest.mark.parametrize(
    "call",
    [
        "QLinearAdd(x, sx, zx, x, sw, zw, sy, zy)",
        "QLinearMul(x, sx, zx, x, sw, zx, sy, zy)",
        "QLinearAveragePool<kernel_shape=[1,2]>(x, sx, zx, sx, zy)",
        "QLinearConcat<axis=0>(sy, zy, x, sx, zx)",
    ],
)
def test_ties(call):
    constants = parameters(np.uint8, sx=0.25, sy=0.5) | {"sw": f32(1)}
    check(f"y = com.microsoft.{call}", {"x": EVERY_CODE.astype(np.uint8)}, constants)


@pytest.mark.parametrize("opset", [12, 13])
def test_softmax(opset):
    body = f"y = com.microsoft.QLinearSoftmax<axis=1, opset={opset}>(x, sx, zx, sy, zy)"
    constants = parameters(np.uint8, sy=1 / 256) | {"zy": np.uint8(0)}
    check(body, {"x": integers(0, 256, 2, 3, 4, dtype=np.uint8)}, constants)


@pytest.mark.parametrize("axes", [[-1], [2, -1]])
def test_reduce_mean(axes):
    x, constants = {"x": integers(0, 256, 2, 3, 4, dtype=np.uint8)}, parameters(np.uint8)
    plain = (
        "r = DequantizeLinear(x, sx, zx) m = ReduceMean<keepdims=0>(r, axes) y = QuantizeLinear(m, sy, zy)"
    )
    (want,) = reference(build(plain, x, constants | {"axes": [-1]}), x)
    body = f"y = com.microsoft.QLinearReduceMean<axes={axes}, keepdims=0>(x, sx, zx, sy, zy)"
    check(body, x, constants, want=want)


def test_channels_last_convolution():
    body = "y = com.microsoft.QLinearConv<channels_last=1, pads=[1,1,1,1]>(x, sx, zx, w, sw, zw, sy, zy)"
    constants = parameters(np.uint8, sy=0.9) | {"w": integers(0, 256, 3, 8, 3, 3, dtype=np.uint8)}
    check(body, {"x": EVERY_CODE.astype(np.uint8)}, constants)


def test_quantize_and_dequantize():
    body = """q = com.microsoft.QuantizeLinear<axis=0>(x, s, z)
              y = com.microsoft.DequantizeLinear<axis=0>(q, s, z)"""
    check(body, {"x": normal(2, 5)}, {"s": f32([0.001, 0.002]), "z": np.int16([0, 9])}, outputs="q y")


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("style", ["QDQ", "QOperator", "dynamic"])
def test_models_from_the_quantizer(style, tmp_path):
    body = """
        a = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(a) d = Conv<group=4>(r, depthwise) s = Sigmoid(d)
        m = Mul(s, r) t = Add(m, r) j = Concat<axis=1>(t, s) p = MaxPool<kernel_shape=[2,2]>(j)
        g = GlobalAveragePool(p) f = Flatten(g) h = Gemm<transB=1>(f, hidden, bias) l = LeakyRelu(h)
        y = MatMul(l, last)"""
    shapes = {
        "w": (4, 3, 3, 3),
        "b": (4,),
        "depthwise": (4, 1, 1, 1),
        "hidden": (6, 8),
        "bias": (6,),
        "last": (6, 5),
    }
    feed, path = {"x": normal(4, 3, 6, 6)}, tmp_path / "quantized.onnx"
    model = build(body, feed, {name: normal(*shape) for name, shape in shapes.items()}, symbolic=False)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [4, 5]))
    del model.opset_import[1:]
    if style == "dynamic":
        quantization.quantize_dynamic(model, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(
            model, path, Calibration(feed), quantization.QuantFormat[style], per_channel=True,
            reduce_range=True, activation_type=quantization.QuantType.QUInt8,
        )  # fmt: skip
    assert_close(onnx2jax.load(path)(**feed), onnxruntime(path, feed)[0])
