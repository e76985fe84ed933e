"""Estimates the microseconds that XLA's three kinds of CPU kernel take: products, convolutions and loops.

Only the ratios matter. The constants are fitted to the times of `benchmarks/operators.py`,
with both supported versions of JAX. Those for an element are in nanoseconds.
"""

from typing import NamedTuple

from onnx2jax.rewrite.target import Target

SMALL_CHANNELS = 16  # XLA has another, slower kernel if neither inputs nor outputs have more channels
UNCACHED_WEIGHT = 2**19  # a smaller weight, as in a recurrent step, is packed in cache at little cost

STEP = 0.34  # the overhead of one step of a compiled loop
_LOOP_START = 0.87
_LIBRARY_START = 2.0
_CONVOLUTION_START = 2.9
_PRODUCT_START = 0.66  # for each product of a batch
_WAKE = 35.0  # waking another core
_PRODUCT_SHARE = 190.0  # the least time of a product that XLA gives to one core

_FETCH = 0.25  # reading an element of a weight, which the other layers have pushed out of the caches
_WRITE = 0.17
_SPILL = 0.35  # added to _WRITE for a tensor that does not stay in cache
_TERM = 0.36  # one vector's load and multiply-add in a loop
_SHUFFLE = 0.81  # moving an element in a transpose
_COPY = 0.22  # copying an element of a gather's row
_TALL = 1.08  # how much slower a product is with its weight on the left
_WINDOW = 1.1  # how much slower a convolution multiplies than a product
_SMALL_KERNEL = 3.0  # how much slower again a convolution of few channels is
_SHORT_RUN = 1.0  # starting on a run of inputs costs as much as this many of them
_SHORT_ROW = 3.5  # starting on a row of an image costs as much as this many pixels
_FAULT = 0.24  # an element of scratch memory that the system must map afresh
_MAPPED_BYTES = 24 * 2**20  # glibc maps afresh on every call above 32 MB, and other layers need some too
_LONG_STRIPS = 2**18  # a matrix of fewer elements stays in cache, however it is walked


class _Rates(NamedTuple):
    """The constants that differ between processors."""

    shared: float  # the least time of a loop or a convolution that XLA gives to one core
    multiply: float  # one vector instruction of a product
    pack: float  # an element of a right operand, which XLA copies into its own layout on every call
    turn: float  # added to `pack` if the operand has a row for each output
    strips: float  # added to `pack` if it is large and has a row for each input, so is read in narrow strips
    lookup: float  # finding a row of a gather
    fused_copy: float  # an element of a gather's row, where XLA computes it again


_RATES = {  # by lanes: fitted on an AMD EPYC with AVX2, and on one with AVX-512
    8: _Rates(shared=66, multiply=0.42, pack=0.55, turn=0.04, strips=0.3, lookup=0.4, fused_copy=8.0),
    16: _Rates(shared=190, multiply=0.34, pack=0.17, turn=0.17, strips=0, lookup=1.5, fused_copy=3.1),
}


def _on_cores(target: Target, nanoseconds: float, share: float | None = None) -> float:
    work = nanoseconds / 1000
    return work / min(target.cores, max(work / (share or _RATES[target.lanes].shared), 1))


def _vectors(target: Target, length: int) -> int:
    return -(-length // target.lanes)


def _stored(target: Target, elements: int) -> float:
    return elements * (_WRITE + _SPILL * min(4 * elements / target.block_bytes, 1))


def time_to_fetch_weight(target: Target, elements: int) -> float:
    return _on_cores(target, _FETCH * elements)


def scratch(elements: int) -> float:
    """The time to map fresh memory for the `elements` that a form holds at once, or 0 if they are few."""
    return elements * _FAULT / 1000 if 4 * elements > _MAPPED_BYTES else 0


def product(target: Target, rows: int, inner: int, columns: int, count: int = 1) -> float:
    rates = _RATES[target.lanes]
    each = (
        rows * (inner + _SHORT_RUN) * _vectors(target, columns) * rates.multiply
        + inner * columns * rates.pack
    )
    work = count * (each + 1000 * _PRODUCT_START) + _stored(target, count * rows * columns)
    return _LIBRARY_START + _on_cores(target, work, _PRODUCT_SHARE)


def layer(target: Target, rows: int, inner: int, columns: int, count: int = 1) -> dict[str, float]:
    """The time of a product by a weight, for each side and layout of the weight that may be the best."""
    size, read = inner * columns, time_to_fetch_weight(target, count * inner * columns)
    rates, right = _RATES[target.lanes], product(target, rows, inner, columns, count)

    def with_more(nanoseconds: float) -> float:
        return read + right + _on_cores(target, nanoseconds * count * size)

    estimates = {
        "weight_right": with_more(rates.strips if size >= _LONG_STRIPS else 0),
        "weight_turned": with_more(rates.turn),
    }
    # With AVX-512, a small weight gains nothing on the left.
    if size >= UNCACHED_WEIGHT or (target.lanes == 8 and rows >= 8):
        left = _TALL * product(target, columns, inner, rows, count)
        estimates["weight_left"] = read + left + shuffle(target, count * rows * columns)
    return estimates


def convolution(target: Target, pixels: int, width: int, taps: int, inputs: int, outputs: int) -> float:
    """The time of XLA's convolution kernel, which works on one row of `width` pixels at a time."""
    rates, steps = _RATES[target.lanes], pixels * (1 + _SHORT_ROW / width) * taps * (inputs + _SHORT_RUN)
    work = steps * _vectors(target, outputs) * rates.multiply * _WINDOW
    work *= _SMALL_KERNEL if max(inputs, outputs) <= SMALL_CHANNELS else 1
    work += taps * inputs * outputs * rates.pack + _stored(target, pixels * outputs)
    return _CONVOLUTION_START + _on_cores(target, work)


def loop(target: Target, rows: int, width: int, terms: int = 1) -> float:
    """The time of a loop that fills rows of `width` neighbouring elements, each with a sum of `terms`."""
    work = rows * (_vectors(target, width) + width % target.lanes / 4) * terms * _TERM
    return _LOOP_START + _on_cores(target, work + _stored(target, rows * width))


def gather(target: Target, rows: int, width: int) -> float:
    rates = _RATES[target.lanes]
    each = rates.lookup + width * (_COPY if target.keeps_barriers else rates.fused_copy)
    return _LOOP_START + _on_cores(target, rows * each + _stored(target, rows * width))


def shuffle(target: Target, elements: int) -> float:
    return _LOOP_START + _on_cores(target, elements * _SHUFFLE + _stored(target, elements))


def vector_product(target: Target, elements: int, parts: int) -> float:
    """The time to multiply one row by a weight that is cut into `parts`, each of which may get a core."""
    return (parts - 1) * _WAKE + elements * _FETCH / 1000 / min(parts, target.cores)
