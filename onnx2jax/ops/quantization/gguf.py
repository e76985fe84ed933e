"""DequantizePacked: the block formats of GGUF files.

A decoder gets each field of all blocks as an int32 matrix of bytes, a row per block, and returns the
rows of values. It finds their scales and their codes, which for a weight happens once, when it is prepared.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Value, dtypes
from onnx2jax.core.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8, Array
from onnx2jax.ops.attributes import as_float_type
from onnx2jax.ops.quantization.packing import regroup_bits
from onnx2jax.ops.registry import operator

_Decoder = Callable[..., Value]

_NONLINEAR_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_DOUBLED_FLOAT4 = [sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12)]


@dataclass(frozen=True)
class _Format:
    elements: int
    fields: tuple[int, ...]  # their lengths in bytes
    decode: _Decoder


FORMATS: dict[str, _Format] = {}


@operator("DequantizePacked", since=29)
def dequantize_packed(
    x: Value, *, format: str, shape: Sequence[int], output_dtype: int = 1, codebook: Array | None = None
) -> Value:
    """Decodes GGUF blocks to floats. The reader adds `codebook` for the formats that need one."""
    core.check_choice("format", format, FORMATS)
    layout, dtype = FORMATS[format], as_float_type("output_dtype", dtypes.from_onnx(output_dtype))
    if not shape or min(shape) < 0 or shape[-1] % layout.elements:
        raise InvalidModelError(f"shape is {list(shape)}, but must end in a multiple of {layout.elements}")
    count, length = math.prod(shape) // layout.elements, sum(layout.fields)
    core.check_shape(f"the payload of {count} {format} blocks", x, [count * length])
    fields = [core.convert(f, INT32) for f in core.split(core.reshape(x, (count, length)), layout.fields, 1)]
    values = layout.decode(*fields) if codebook is None else layout.decode(*fields, codebook)
    return core.convert(core.reshape(values, shape), dtype)


def _format(name: str, elements: int, *fields: int) -> Callable[[_Decoder], _Decoder]:
    def register(decode: _Decoder) -> _Decoder:
        FORMATS[f"gguf:{name}"] = _Format(elements, fields, decode)
        return decode

    return register


def _rows(x: Value) -> Value:
    return core.reshape(x, (x.shape[0], core.product(x.shape[1:])))


def _runs(x: Value, length: core.Size) -> Value:
    return core.reshape(x, (x.shape[0], x.shape[1] // length, length))


def _bits(x: Value, start: int | Value, count: int) -> Value:
    return core.binary("shift_right", x, start) & ((1 << count) - 1)


def _planes(x: Value, bits: int, run: int = 1, width: int = 8) -> Value:
    """Cuts numbers of `width` bits into fields of `bits`.

    Each `run` numbers give all their lowest fields first, then all their next ones, and so on.
    """
    return _rows(_bits(_runs(x, run)[:, :, None], core.constant(range(0, width, bits), INT32)[:, None], bits))


def _words(x: Value, bits: int) -> Value:
    return regroup_bits(x, 8, bits, x.shape[1] * 8 // bits, INT32)


def _signed(x: Value) -> Value:
    return core.convert(core.convert(x, UINT8), INT8)


def _half(x: Value) -> Value:
    return core.widen(core.bitcast(core.convert(_words(x, 16), np.dtype(np.uint16)), FLOAT16))


def _lookup(table: Sequence[float] | Array, index: Value) -> Value:
    return _rows(core.gather(core.constant(np.asarray(table), FLOAT32), [index], in_range=True))


def _scaled(scales: Value, factor: Value | None = None, offsets: Value | None = None) -> Value:
    """scales * factor + offsets, where each scale and each offset serves a run of neighbouring entries."""
    if factor is not None:
        fine = _runs(core.convert(factor, FLOAT32), factor.shape[1] // scales.shape[1])
        scales = _rows(scales[..., None] * fine)
    if offsets is None:
        return scales
    return _rows(_runs(scales, scales.shape[1] // offsets.shape[1]) + offsets[..., None])


def _values(scales: Value, codes: Value, bits: int, least: float = 0, offsets: Value | None = None) -> Value:
    """Dequantizes `codes`, as the result of a decoder. Each is `least` plus a whole number of `bits` bits."""
    block = codes.shape[1] // scales.shape[1]
    y = _scaled(scales, codes, offsets=offsets)
    return core.dequantized(
        y, codes, {"scales": scales, "offsets": offsets}, axis=1, block_size=block, bits=bits, least=least
    )


def _signed_values(scales: Value, codes: Value, bits: int) -> Value:
    return _values(scales, codes, bits, -(2 ** (bits - 1)))


@_format("q1_0", 128, 2, 16)
def _q1_0(d: Value, q: Value) -> Value:
    return _values(2 * _half(d), core.convert(_planes(q, 1), FLOAT32) - 0.5, 1, -0.5)


@_format("q2_0", 64, 2, 16)
def _q2_0(d: Value, q: Value) -> Value:
    return _values(_half(d), _planes(q, 2) - 1, 2, -1)


@_format("q4_0", 32, 2, 16)
def _q4_0(d: Value, q: Value) -> Value:
    return _signed_values(_half(d), _planes(q, 4, 16) - 8, 4)


@_format("q4_1", 32, 2, 2, 16)
def _q4_1(d: Value, least: Value, q: Value) -> Value:
    return _values(_half(d), _planes(q, 4, 16), 4, offsets=_half(least))


@_format("q5_0", 32, 2, 4, 16)
def _q5_0(d: Value, high: Value, q: Value) -> Value:
    return _signed_values(_half(d), _planes(q, 4, 16) + 16 * _planes(high, 1) - 16, 5)


@_format("q5_1", 32, 2, 2, 4, 16)
def _q5_1(d: Value, least: Value, high: Value, q: Value) -> Value:
    return _values(_half(d), _planes(q, 4, 16) + 16 * _planes(high, 1), 5, offsets=_half(least))


@_format("q8_0", 32, 2, 32)
@_format("q8_1", 32, 4, 32)
def _q8_0(d: Value, q: Value) -> Value:
    return _signed_values(_half(d[:, :2]), _signed(q), 8)


@_format("q2_k", 256, 16, 64, 2, 2)
def _q2_k(scales: Value, q: Value, d: Value, least: Value) -> Value:
    offsets = _scaled(-_half(least), _bits(scales, 4, 4))
    return _values(_scaled(_half(d), scales & 15), _planes(q, 2, 32), 2, offsets=offsets)


@_format("q3_k", 256, 32, 64, 8, 4, 2)
def _q3_k(high: Value, q: Value, scales: Value, high_scales: Value, d: Value) -> Value:
    scales = _planes(scales, 4, 8) + 16 * _planes(high_scales, 2, 4) - 32
    return _signed_values(_scaled(_half(d), scales), _planes(q, 2, 32) + 4 * _planes(high, 1, 32) - 4, 3)


def _six_bit_groups(d: Value, least: Value, packed: Value, codes: Value, bits: int) -> Value:
    """Dequantizes a block of eight groups, whose scales and offsets have 6 bits each in `packed`.

    The last four of each borrow two bits from the bytes of the first four.
    """
    scales, offsets = (
        core.concat([first & 63, _bits(packed[:, 8:], start, 4) + 16 * _bits(first, 6, 2)], 1)
        for first, start in ((packed[:, :4], 0), (packed[:, 4:8], 4))
    )
    return _values(_scaled(_half(d), scales), codes, bits, offsets=_scaled(-_half(least), offsets))


@_format("q4_k", 256, 2, 2, 12, 128)
def _q4_k(d: Value, least: Value, packed: Value, q: Value) -> Value:
    return _six_bit_groups(d, least, packed, _planes(q, 4, 32), 4)


@_format("q5_k", 256, 2, 2, 12, 32, 128)
def _q5_k(d: Value, least: Value, packed: Value, high: Value, q: Value) -> Value:
    return _six_bit_groups(d, least, packed, _planes(q, 4, 32) + 16 * _planes(high, 1, 32), 5)


@_format("q6_k", 256, 128, 64, 16, 2)
def _q6_k(q: Value, high: Value, scales: Value, d: Value) -> Value:
    codes = _planes(q, 4, 64) + 16 * _planes(high, 2, 32) - 32
    return _signed_values(_scaled(_half(d), _signed(scales)), codes, 6)


@_format("q8_k", 256, 4, 256, 32)
def _q8_k(d: Value, q: Value, sums: Value) -> Value:
    return _signed_values(core.bitcast(_words(d, 32), FLOAT32), _signed(q), 8)


def _trits(q: Value, count: int) -> Value:
    """The ternary codes in each byte: the first `count` digits, in base 3, of its fraction of 256."""
    shifted = q[:, None] * core.constant([[3**i] for i in range(count)], INT32)
    return _rows(_bits((shifted & 255) * 3, 8, 2))


@_format("tq1_0", 256, 32, 16, 4, 2)
def _tq1_0(first: Value, second: Value, third: Value, d: Value) -> Value:
    return _values(
        _half(d), core.concat([_trits(first, 5), _trits(second, 5), _trits(third, 4)], 1) - 1, 2, -1
    )


@_format("tq2_0", 256, 64, 2)
def _tq2_0(q: Value, d: Value) -> Value:
    return _values(_half(d), _planes(q, 2, 32) - 1, 2, -1)


@_format("mxfp4", 32, 1, 16)
def _mxfp4(exponent: Value, q: Value) -> Value:
    halved = [2.0 ** (e - 128) for e in range(256)]
    return _signed_values(_lookup(halved, exponent), _lookup(_DOUBLED_FLOAT4, _planes(q, 4, 16)), 5)


@_format("nvfp4", 64, 4, 32)
def _nvfp4(scales: Value, q: Value) -> Value:
    """Decodes NVFP4 blocks. Their scales are float8e4m3 without a sign, and the code of NaN means 0."""
    halved = [(m + 8 * (e > 0)) * 2.0 ** (max(e, 1) - 11) for e in range(16) for m in range(8)]
    table = [*halved[:-1], 0, *halved]
    return _signed_values(_lookup(table, scales), _lookup(_DOUBLED_FLOAT4, _planes(q, 4, 8)), 5)


@_format("iq4_nl", 32, 2, 16)
def _iq4_nl(d: Value, q: Value) -> Value:
    return _signed_values(_half(d), _lookup(_NONLINEAR_LEVELS, _planes(q, 4, 16)), 8)


@_format("iq4_xs", 256, 2, 2, 4, 128)
def _iq4_xs(d: Value, high_scales: Value, scales: Value, q: Value) -> Value:
    scales = _planes(scales, 4) + 16 * _planes(high_scales, 2) - 32
    return _signed_values(_scaled(_half(d), scales), _lookup(_NONLINEAR_LEVELS, _planes(q, 4, 16)), 8)


def _odd(x: Value) -> Value:
    return 2 * x + 1


def _signs(mask: Value) -> Value:
    return core.convert(1 - 2 * _planes(mask, 1), FLOAT32)


def _even_signs(mask: Value) -> Value:
    """Expands a mask of seven bits to eight signs, of which the last makes the number of minuses even."""
    masks = np.array([m | m.bit_count() % 2 << 7 for m in range(128)])
    return _lookup(1 - 2 * (masks[:, None] >> np.arange(8) & 1), mask)


def _with_shared_word(d: Value, index: Value, shared: Value, codebook: Array) -> Value:
    """Decodes blocks in which 32 values share a word: four masks of 7 sign bits, and then a scale."""
    words = _words(shared, 32)
    signs = _even_signs(_planes(words, 7, width=28))
    return _signed_values(_scaled(d, _odd(_bits(words, 28, 4))), _lookup(codebook, index) * signs, 8)


@_format("iq2_xxs", 256, 2, 64)
def _iq2_xxs(d: Value, q: Value, codebook: Array) -> Value:
    return _with_shared_word(_half(d) / 8, _rows(_runs(q, 8)[..., :4]), _rows(_runs(q, 8)[..., 4:]), codebook)


@_format("iq3_xxs", 256, 2, 64, 32)
def _iq3_xxs(d: Value, q: Value, shared: Value, codebook: Array) -> Value:
    return _with_shared_word(_half(d) / 4, q, shared, codebook)


@_format("iq2_xs", 256, 2, 64, 8)
def _iq2_xs(d: Value, q: Value, scales: Value, codebook: Array) -> Value:
    words = _words(q, 16)
    signs = _even_signs(_bits(words, 9, 7))
    codes = _lookup(codebook, words & 511) * signs
    return _signed_values(_scaled(_half(d) / 8, _odd(_planes(scales, 4))), codes, 8)


@_format("iq2_s", 256, 2, 32, 32, 8, 8)
def _iq2_s(d: Value, q: Value, mask: Value, high: Value, scales: Value, codebook: Array) -> Value:
    levels = _lookup(codebook, q + 256 * _planes(high, 2))
    return _signed_values(_scaled(_half(d) / 8, _odd(_planes(scales, 4))), levels * _signs(mask), 8)


@_format("iq3_s", 256, 2, 64, 8, 32, 4)
def _iq3_s(d: Value, q: Value, high: Value, mask: Value, scales: Value, codebook: Array) -> Value:
    levels = _lookup(codebook, q + 256 * _planes(high, 1))
    return _signed_values(_scaled(_half(d), _odd(_planes(scales, 4))), levels * _signs(mask), 8)


def _nudged(scales: Value, levels: Value, downward: Value) -> Value:
    """Dequantizes ternary levels, of which each run is moved an eighth up or down.

    They then all lie whole quarters apart, and so are codes of 4 bits.
    """
    quarters = _scaled(4 * levels, offsets=_lookup([0.5, -0.5], downward))
    return _values(scales / 4, quarters, 4, -4.5)


@_format("iq1_s", 256, 2, 32, 16)
def _iq1_s(d: Value, q: Value, high: Value, codebook: Array) -> Value:
    words = _words(high, 16)
    levels = _lookup(codebook, q + 256 * _planes(words, 3, width=12))
    return _nudged(_scaled(_half(d), _odd(_bits(words, 12, 3))), levels, _bits(words, 15, 1))


@_format("iq1_m", 256, 32, 16, 8)
def _iq1_m(q: Value, high: Value, scales: Value, codebook: Array) -> Value:
    """Decodes IQ1_M. A block's own scale is spread over the top four bits of the four words of `scales`."""
    words, nibbles = _words(scales, 16), _planes(high, 4)
    d = _half(regroup_bits(_bits(words, 12, 4), 4, 8, 2, INT32))
    levels = _lookup(codebook, q + 256 * (nibbles & 7))
    return _nudged(_scaled(d, _odd(_planes(words, 3, width=12))), levels, _bits(nibbles, 3, 1))
