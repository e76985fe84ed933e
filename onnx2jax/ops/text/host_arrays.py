"""Building blocks for operators that run as Python on the host, outside the compiled program.

They wrap a function of NumPy arrays as a step of the graph, even if its result's size depends on the data.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import OBJECT, Dim, Shape, TensorType, Value
from onnx2jax.core.dtypes import INT64, STRING, Array, DType


def box(item: object) -> Array:
    """Wraps any object in a scalar array of type OBJECT, from which `.item()` gives it back."""
    array = np.empty((), STRING)
    array[()] = item
    return array


def host_array(function: Callable[[Array], Array], x: Value, dtype: DType, shape: Shape) -> Value:
    """A step that applies `function` to `x` on the host, and whose result has this type and shape."""
    return core.host(lambda array: [function(array)], [x], [TensorType(dtype, shape)])[0]


def host_resized(
    function: Callable[[Array], Array], x: Value, dtype: DType, shape: Sequence[int | Dim | None]
) -> Value:
    """Applies `function` to `x` on the host. The data decides the result's size wherever `shape` has None."""
    free = [axis for axis, size in enumerate(shape) if size is None]

    def compute(array: Array) -> list[Array]:
        result = function(array)
        return [box(result), np.array([result.shape[axis] for axis in free], INT64)]

    boxed, sizes = core.host(compute, [x], [OBJECT, TensorType(INT64, (len(free),))])
    found = iter(core.read_sizes(sizes))
    full_shape = tuple(next(found) if size is None else size for size in shape)
    return host_array(lambda array: np.asarray(array.item()), boxed, dtype, full_shape)


def padded(rows: Sequence[Sequence[str]], shape: Sequence[int], padding: str) -> Array:
    """Stacks lists of strings, one for each position in `shape`, along a last axis that fits the longest."""
    result = np.full((len(rows), max(map(len, rows), default=0)), padding, STRING)
    for line, row in zip(result, rows, strict=True):
        line[: len(row)] = row
    return result.reshape(*shape, result.shape[1])
