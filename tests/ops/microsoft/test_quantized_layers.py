import numpy as np
import pytest

from tests.models import check, f32, integers, normal


def quantized(name, shape, parameter_shape):
    return {
        name: integers(-64, 64, *shape, dtype=np.int8),
        f"{name}s": f32(integers(5, 15, *parameter_shape) / 1000),
        f"{name}z": np.zeros(parameter_shape, np.int8),
    }


@pytest.mark.parametrize(("shape", "unidirectional"), [((), 0), ((24,), 1)])
def test_attention(shape, unidirectional):
    body = f"""y, present = com.microsoft.QAttention<num_heads=2, unidirectional={unidirectional}>(
        x, w, b, xs, ws, mask, xz, wz, past)"""
    inputs = {"x": integers(0, 256, 2, 3, 8, dtype=np.uint8), "mask": np.int32([5, 4])}
    constants = quantized("w", (8, 24), shape) | {"b": normal(24), "xs": f32(0.01), "xz": np.uint8(128)}
    check(body, inputs | {"past": normal(2, 2, 2, 2, 4)}, constants, outputs="y present")


@pytest.mark.parametrize(
    ("direction", "shape", "lengths"),
    [("forward", (1,), '""'), ("bidirectional", (2, 12), '""'), ("reverse", (1,), "n")],
)
def test_lstm(direction, shape, lengths):
    body = f"""y, h, c = com.microsoft.DynamicQuantizeLSTM<hidden_size=3, direction="{direction}">(
        x, w, r, b, {lengths}, "", "", "", ws, wz, rs, rz)"""
    count = shape[0]
    constants = quantized("w", (count, 5, 12), shape) | quantized("r", (count, 3, 12), shape)
    constants |= {"b": normal(count, 24), "n": np.int32([4, 4])}
    check(body, {"x": normal(4, 2, 5)}, constants, outputs="y h c")
