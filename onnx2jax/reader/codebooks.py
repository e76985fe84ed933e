"""The lookup tables of DequantizePacked's `iq1`, `iq2` and `iq3` formats, which the onnx package ships."""

from functools import lru_cache

import numpy as np

from onnx2jax.core import UnsupportedError
from onnx2jax.core.dtypes import Array

_TABLES = {
    "gguf:iq1_s": "iq1s_grid",
    "gguf:iq1_m": "iq1s_grid",
    "gguf:iq2_xxs": "iq2xxs_grid",
    "gguf:iq2_xs": "iq2xs_grid",
    "gguf:iq2_s": "iq2s_grid",
    "gguf:iq3_xxs": "iq3xxs_grid",
    "gguf:iq3_s": "iq3s_grid",
}


@lru_cache(maxsize=32)
def codebook(format_: str) -> Array | None:
    """A format's table, with a row of values for each index. None if the format has no such table."""
    if format_ not in _TABLES:
        return None
    try:  # a private module, which another release may move or change
        from onnx.reference.ops._gguf_codebooks import CODEBOOKS

        width, levels, bits, digits = CODEBOOKS[_TABLES[format_]]
    except (ImportError, KeyError, TypeError, ValueError):
        raise UnsupportedError(
            f'the format "{format_}" needs a table that this release of the onnx package lacks. '
            "Install onnx 1.24, or quantize to another format"
        ) from None
    stream = np.unpackbits(np.frombuffer(bytes.fromhex(digits), np.uint8), bitorder="little")
    return np.take(levels, stream.reshape(-1, width, bits) @ 2 ** np.arange(bits))
