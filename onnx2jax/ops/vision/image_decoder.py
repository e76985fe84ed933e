"""Decoding image files, with Pillow on the host."""

import io
from importlib.util import find_spec

import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, ShapeError, UnsupportedError, Value
from onnx2jax.core.dtypes import UINT8, Array
from onnx2jax.ops.registry import operator
from onnx2jax.ops.text.host_arrays import host_resized

# Only the formats that the specification lists: some of Pillow's others start external programs.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


@operator("ImageDecoder", since=20)
def image_decoder(encoded: Value, *, pixel_format: str = "RGB") -> Value:
    """A file that cannot be decoded gives an image with no pixels."""
    core.check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale"))
    if encoded.dtype != UINT8:
        raise ShapeError(f"an encoded image must be uint8, not {encoded}")
    if find_spec("PIL") is None:
        raise UnsupportedError("decoding images needs Pillow: pip install 'onnx2jax[images]'")
    channels = 1 if pixel_format == "Grayscale" else 3
    image = host_resized(lambda data: _decode(data, channels), encoded, UINT8, (None, None, channels))
    return core.reverse(image, 2) if pixel_format == "BGR" else image


def _decode(data: Array, channels: int) -> Array:
    from PIL import Image

    try:
        with Image.open(io.BytesIO(data.tobytes()), formats=_FORMATS) as file:
            is_deep = file.mode.startswith("I")  # Pillow would clip 16-bit grey instead of scaling it
            image = Image.fromarray((np.asarray(file) >> 8).astype(UINT8)) if is_deep else file
            return np.atleast_3d(np.asarray(image.convert("L" if channels == 1 else "RGB")))
    except Image.DecompressionBombError as error:
        raise InputError(f"the image is too large to decode: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError):
        return np.empty((0, 0, channels), UINT8)
