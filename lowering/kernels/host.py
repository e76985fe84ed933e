"""Finds out whether kernels can run on this machine."""

import platform
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path

from onnx2jax.core.kernels.ops import Processor
from onnx2jax.lowering.kernels import ffi

_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"}  # what LLVM takes x86-64-v3 to have
_AVX512 = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@cache
def description() -> str:
    """The processor's model and instruction sets, on which machine code depends."""
    if not (info := Path("/proc/cpuinfo")).exists():
        return repr(platform.uname())
    with info.open(encoding="utf-8") as lines:
        first = takewhile(str.strip, lines)
        return "".join(x for x in first if x.startswith(("model", "flags", "Features", "CPU part")))


def processors(cores: int) -> list[Processor]:
    """The kinds of processor whose kernels this machine can run, with the fastest first."""
    if platform.machine() != "x86_64" or not find_spec("llvmlite") or not ffi.is_known():
        return []
    flags = set(description().split())
    needs = {
        Processor(16, True, cores): {*_AVX512, "avx512_vnni"},
        Processor(16, False, cores): _AVX512,
        Processor(8, True, cores): {"avx_vnni"},
        Processor(8, False, cores): set(),
    }
    return [kind for kind, own in needs.items() if flags >= _AVX2 | own]


@cache
def processor(cores: int) -> Processor | None:
    """The processor that kernels are generated for, or None if XLA must do without them."""
    return next(iter(processors(cores)), None)
