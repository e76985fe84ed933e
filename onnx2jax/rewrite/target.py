"""What a rewrite may ask about the hardware that a graph is rewritten for."""

import os
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import numpy as np

from onnx2jax.core.kernels.ops import Processor
from onnx2jax.rewrite.choice import Choice, Tuner


@dataclass(frozen=True)
class Target:
    platform: Literal["cpu", "gpu", "tpu"]
    lanes: int  # how many float32 numbers one vector instruction takes
    block_bytes: int  # how much one block of a large computation works on: on a CPU, what stays in cache
    stores_halves: bool  # whether a 16-bit product is much faster if its result is 16 bits wide too
    cores: int = 1
    keeps_barriers: bool = True  # whether `core.stored` keeps XLA from fusing two loops into one
    keeps_weights: bool = True  # whether a rearranged weight is made once, and not on every call
    is_lean: bool = False  # whether it is traced, and its derivatives are to keep little
    is_partitioned: bool = False  # whether the program runs on several devices
    kernels: Processor | None = None  # set if the program may call generated kernels
    tuner: Tuner | None = None  # times forms on this machine

    def pick(self, choice: Choice) -> str:
        return choice.cheapest if self.tuner is None else self.tuner(choice)


def core_count() -> int:
    """The number of cores that this process may use, which is how many threads XLA starts."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_lanes() -> int:
    extensions = np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())
    return 16 if {"AVX512F", "X86_V4"} & set(extensions) else 8


_IS_NEW = tuple(map(int, metadata.version("jaxlib").split(".")[:2])) >= (0, 12)

CPU = Target(
    "cpu",
    lanes=_cpu_lanes(),
    block_bytes=2**22,
    stores_halves=False,
    cores=core_count(),
    keeps_barriers=_IS_NEW,
)
GPU = Target("gpu", lanes=32, block_bytes=2**28, stores_halves=True)
TPU = Target("tpu", lanes=128, block_bytes=2**28, stores_halves=True)
