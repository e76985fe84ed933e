"""What a rewrite may ask about the hardware that a graph is rewritten for."""

from dataclasses import dataclass
from typing import Literal

import numpy as np


@dataclass(frozen=True)
class Target:
    platform: Literal["cpu", "gpu", "tpu"]
    lanes: int  # how many float32 numbers one vector instruction takes
    block_bytes: (
        int  # how much one block of a large computation should work on: on a CPU, what stays in cache
    )
    stores_halves: bool  # whether a 16-bit product is much faster if its result is 16 bits wide too


def _cpu_lanes() -> int:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    return 16 if {"AVX512F", "X86_V4"} & set(extensions) else 8


CPU = Target("cpu", _cpu_lanes(), block_bytes=2**22, stores_halves=False)
GPU = Target("gpu", lanes=32, block_bytes=2**28, stores_halves=True)
TPU = Target("tpu", lanes=128, block_bytes=2**28, stores_halves=True)
