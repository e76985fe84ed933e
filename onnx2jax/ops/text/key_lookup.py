"""Finding the position of each element of a tensor in a fixed list of keys.

The encoders look up categories this way, and TfIdfVectorizer looks up n-grams. Strings are found in a dict
on the host. Numbers are found by a binary search in the compiled program, which also works under `jit`.
"""

from collections.abc import Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import ShapeError, TensorType, Value, dtypes
from onnx2jax.core.dtypes import INT32, STRING, Array


def find(x: Value, keys: Array) -> Value:
    """The position of each element's last match in `keys`, or len(keys). NaN matches NaN."""
    if x.dtype != keys.dtype:
        raise ShapeError(f"cannot look up {x} among keys of type {dtypes.dtype_name(keys.dtype)}")
    if x.dtype == STRING:
        return _find_strings(x, keys)
    (nans,) = np.nonzero(keys != keys)
    positions = find_rows([x], keys[:, None])
    return core.where(core.is_nan(x), int(nans[-1]), positions) if nans.size else positions


def find_rows(columns: Sequence[Value], keys: Array) -> Value:
    """The position of each tuple's last match among the rows of `keys`, or len(keys), by binary search.

    The tuples hold numbers, and `columns[i]` is compared with `keys[:, i]`.
    """
    (usable,) = np.nonzero((keys == keys).all(axis=1))
    if not usable.size:
        return core.full(columns[0].shape, len(keys), INT32)
    order = usable[np.lexsort(keys[usable].T[::-1])]
    tables = [core.constant(column) for column in keys[order].T]

    def keys_at(index: Value) -> list[tuple[Value, Value]]:
        found = (core.gather(table, [index], in_range=True) for table in tables)
        return list(zip(found, columns, strict=True))

    def advance(index: Value, stride: Value) -> list[Value]:
        probe = core.minimum(index + stride, len(order) - 1)
        *leading, (key, x) = keys_at(probe)
        not_past = key <= x
        for key, x in reversed(leading):
            not_past = core.where(core.equal(key, x), not_past, key < x)
        return [core.where(not_past, probe, index)]

    strides = 2 ** np.arange(len(order).bit_length(), dtype=INT32)[::-1]
    start = core.full(columns[0].shape, 0, INT32)
    (index,) = core.scan(advance, [start], [core.constant(strides)], len(strides))
    position = core.gather(core.constant(order, INT32), [index], in_range=True)
    for key, x in keys_at(index):
        position = core.where(core.equal(key, x), position, len(keys))
    return position


def _find_strings(x: Value, keys: Array) -> Value:
    positions = {key: position for position, key in enumerate(keys)}

    def look_up(strings: Array) -> list[Array]:
        found = [positions.get(string, len(keys)) for string in strings.flat]
        return [np.array(found, INT32).reshape(strings.shape)]

    return core.host(look_up, [x], [TensorType(INT32, x.shape)])[0]
