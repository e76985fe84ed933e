"""Finds out whether prepared values hold all of a weight, and how to make that weight from them again."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Value, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.core.kernels.ops import ToPanels
from onnx2jax.lowering import Context
from onnx2jax.runtime.loaded import Packed

_Step: TypeAlias = Callable[[Array], Array]


class _Part(NamedTuple):
    """A prepared array, and the steps that lead from it back to `source`: a weight, or a slice of one."""

    array: jax.Array
    steps: Sequence[_Step]
    source: Value

    def unpacked(self) -> Array:
        return reduce(lambda array, step: step(array), self.steps, np.asarray(self.array))


def as_packed(prepared: Mapping[Value, jax.Array]) -> Packed | None:
    """A stand-in for the one weight that these values are made from, or None if they have lost any of it."""
    parts = [part for x, array in prepared.items() if (part := _part(x, array))]
    whole = [part for part in parts if isinstance(part.source.op, core.Weight)]
    axis, parts = (0, whole[:1]) if whole else _side_by_side(parts)
    if not parts:
        return None

    def unpack() -> Array:
        arrays = [part.unpacked() for part in parts]
        return np.concatenate(arrays, axis) if arrays[1:] else arrays[0]

    return Packed(unpack, _held(parts[0].source), parts[0].array.device)


def _held(x: Value) -> dtypes.DType:
    return Context().dtype(x.dtype)


def _part(x: Value, array: jax.Array) -> _Part | None:
    steps = list[_Step]()
    if array.dtype != _held(x):
        return None
    while step := _inverse(x):
        steps.append(step)
        x = x.inputs[0]
    stored = x.inputs[0] if isinstance(x.op, core.Slice) and set(x.op.steps) == {1} else x
    return _Part(array, steps, x) if isinstance(stored.op, core.Weight) else None


def _side_by_side(parts: Sequence[_Part]) -> tuple[int, list[_Part]]:
    """An axis, and the slices that make up the weight along it. There are none if they leave a gap."""
    by_start = {core.static(x.source.op.starts): x for x in parts if isinstance(x.source.op, core.Slice)}
    starts = sorted(by_start)
    slices = [by_start[start].source for start in starts]
    for axis, size in enumerate(shape := slices[0].inputs[0].shape if slices else ()):
        ends = list(accumulate((x.shape[axis] for x in slices), initial=0))
        is_across = all(core.replaced(x.shape, axis, size) == shape for x in slices)
        if is_across and ends == [*(start[axis] for start in starts), size]:
            return axis, [by_start[start] for start in starts]
    return 0, []


def _inverse(y: Value) -> _Step | None:
    """The function that gives the first operand of `y` back exactly, if there is one."""
    if not y.inputs or not core.is_static(y.inputs[0].shape):
        return None
    x = y.inputs[0]
    shape = core.static(x.shape)
    match y.op:
        case core.Reshape():
            return lambda array: array.reshape(shape)
        case core.Transpose(perm):
            return lambda array: array.transpose(np.argsort(perm))
        case core.Pad(pads) if min(core.static(sum(pads, ())), default=0) >= 0:
            inner = tuple(slice(before, before + size) for (before, _), size in zip(pads, shape, strict=True))
            return lambda array: array[inner]
        case ToPanels() as packing:
            return lambda array: packing.unpacked(array, shape[-1]).reshape(shape)
        case core.Words():
            return lambda array: np.ascontiguousarray(array, "<i4").view(np.uint8)
        case core.Pack(bits) if _lies_in(x, 0, 2**bits - 1):
            return partial(_fields, bits)
        case core.Convert() if _keeps_values(x, y.dtype):
            return lambda array: array.astype(_held(x))
        case core.Binary("sub") if x.dtype == dtypes.INT32:
            low, high = core.value_range(y.inputs[1])
            return (lambda array: array + np.int32(low)) if low == high else None
    return None


def _fields(bits: int, words: Array) -> Array:
    shifts = np.arange(0, core.WORD_BITS, bits, dtype=np.int32)[:, None]
    fields: Array = words[:, None] >> shifts & 2**bits - 1
    return fields.reshape(-1, words.shape[1])


def _keeps_values(x: Value, dtype: dtypes.DType) -> bool:
    if all(dtypes.is_integer(each) and each.itemsize <= 4 for each in (x.dtype, dtype)):
        return _lies_in(x, *dtypes.finite_range(dtype))
    return (x.dtype, dtype) == (dtypes.FLOAT16, dtypes.FLOAT32)


def _lies_in(x: Value, least: float, most: float) -> bool:
    low, high = core.value_range(x)
    return least <= low and high <= most
