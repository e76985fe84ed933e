import io
import sys

import numpy as np
import pytest
from PIL import Image

import onnx2jax
from tests.models import build, check, integers

PIXELS = integers(0, 256, 4, 5, 4, dtype=np.uint8)


def encoded(pixels, format="PNG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return np.frombuffer(file.getvalue(), np.uint8)


def test_alpha_is_dropped():
    check('y = ImageDecoder<pixel_format="BGR">(x)', {"x": encoded(PIXELS)}, want=PIXELS[..., 2::-1])


def test_16_bits_are_scaled():
    x = encoded(PIXELS[..., 0].astype(np.uint16) * 257)
    check('y = ImageDecoder<pixel_format="Grayscale">(x)', {"x": x}, want=PIXELS[..., :1])


@pytest.mark.parametrize("x", [PIXELS.ravel(), encoded(PIXELS)[:60], encoded(PIXELS, "GIF")])
def test_what_cannot_be_decoded_is_empty(x):
    check("y = ImageDecoder(x)", {"x": x}, want=np.empty((0, 0, 3), np.uint8))


def test_without_pillow(monkeypatch):
    model = build("y = ImageDecoder(x)", {"x": encoded(PIXELS)})
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnx2jax.UnsupportedError, match="needs Pillow"):
        onnx2jax.load(model)
