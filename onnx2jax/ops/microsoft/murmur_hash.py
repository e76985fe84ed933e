"""The 32-bit MurmurHash3, as converted scikit-learn feature hashers use it. Strings stay on the host."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

import numpy as np

from onnx2jax import core
from onnx2jax.core import ShapeError, Value, dtypes
from onnx2jax.core.dtypes import INT32, STRING, Array
from onnx2jax.ops.registry import MICROSOFT, operator
from onnx2jax.ops.text.host_arrays import host_array

_UINT32, _UINT64 = np.dtype(np.uint32), np.dtype(np.uint64)
_Words = TypeVar("_Words", Value, Array)  # of uint32, one for each key


def _shifted_right(x: _Words, bits: int) -> _Words:
    if isinstance(x, Value):
        return core.binary("shift_right", x, bits)
    return np.asarray(x >> bits)


def _rotated_left(x: _Words, bits: int) -> _Words:
    rotated: _Words = x * (1 << bits) | _shifted_right(x, 32 - bits)
    return rotated


def _hash(state: _Words, words: Iterable[_Words], length: int) -> _Words:
    """Hashes keys of `length` bytes, given as little-endian words with the last padded by zeros."""
    for index, word in enumerate(words):
        state = state ^ _rotated_left(word * 0xCC9E2D51, 15) * 0x1B873593
        if index < length // 4:
            state = _rotated_left(state, 13) * 5 + 0xE6546B64
    state = state ^ length
    for bits, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        state = (state ^ _shifted_right(state, bits)) * factor
    hashes: _Words = state ^ _shifted_right(state, 16)
    return hashes


def _hash_strings(strings: Array, seed: int) -> Array:
    """Hashes the UTF-8 bytes of each string. Strings of one length are hashed together."""
    keys, places = [text.encode() for text in strings.flat], defaultdict[int, list[int]](list)
    for place, key in enumerate(keys):
        places[len(key)].append(place)
    hashes = np.full(len(keys), seed, _UINT32)
    for length, group in places.items():
        data = b"".join(keys[place] + bytes(-length % 4) for place in group)
        hashes[group] = _hash(hashes[group], np.frombuffer(data, "<u4").reshape(len(group), -1).T, length)
    return hashes.reshape(strings.shape)


def _words(x: Value) -> list[Value]:
    if x.dtype.kind not in "iuf" or x.dtype.itemsize not in (4, 8):
        raise ShapeError(f"the keys are {x}, but must be strings, or numbers of 32 or 64 bits")
    if x.dtype.itemsize == 4:
        return [core.bitcast(x, _UINT32)]
    whole = core.bitcast(x, _UINT64) if dtypes.is_float(x.dtype) else x
    high = _shifted_right(_shifted_right(whole, 16), 16)  # in two steps, as it may be held in 32 bits
    return [core.convert(part, _UINT32) for part in (whole, high)]


@operator("MurmurHash3", domain=MICROSOFT)
def murmur_hash(x: Value, *, seed: int = 0, positive: int = 1) -> Value:
    """The hash of each element's bytes: a uint32 if `positive` is 1, and otherwise an int32."""
    seed %= 2**32
    if x.dtype == STRING:
        hashes = host_array(lambda strings: _hash_strings(strings, seed), x, _UINT32, x.shape)
    else:
        hashes = _hash(core.full(x.shape, seed, _UINT32), _words(x), x.dtype.itemsize)
    return hashes if positive == 1 else core.bitcast(hashes, INT32)
