"""A model's weights, and what has been prepared from them."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeAlias

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering import Context, types
from onnx2jax.lowering.inference import TwoForms
from onnx2jax.reader.external import unmapped
from onnx2jax.runtime.inputs import Tensor, is_sharded, is_traced
from onnx2jax.runtime.prepared import Preparation

Shortcut: TypeAlias = Callable[..., Sequence[object]]


def to_leaf(array: Array, float_type: dtypes.DType | None) -> Tensor:
    """Puts a weight on the default device. A double that `dtype=` would round stays whole, in NumPy."""
    is_float = array.dtype in dtypes.STANDARD_FLOATS
    if is_float and float_type is not None and float_type.itemsize > array.itemsize:
        array = array.astype(types.edge_dtype(float_type))
    is_double = array.dtype.kind in "fc" and types.is_wide(array.dtype)
    if is_double and float_type == dtypes.FLOAT32 and not jax.enable_x64.value:
        return read_only(array.copy())
    held = array if is_double else array.astype(types.edge_dtype(array.dtype), copy=False)
    with jax.core.eval_context(), jax.enable_x64(is_double or jax.enable_x64.value):
        leaf: jax.Array = jax.device_put(unmapped(held))
        return leaf.block_until_ready()


def read_only(array: Array) -> Array:
    """Protects a NumPy leaf, which `Model.params` hands out."""
    array.flags.writeable = False
    return array


class Weights:
    """The owner of a model's weights and their prepared forms. `arrays` and `frozen` may hold tracers."""

    def __init__(self, arrays: Mapping[str, Tensor], frozen: Mapping[str, Tensor]) -> None:
        self.arrays, self.frozen = arrays, frozen
        self.is_traced = any(map(is_traced, (*arrays.values(), *frozen.values())))
        self.shortcuts: dict[Hashable, Shortcut] = {}  # by the kinds of a call's arguments
        self.forms: weakref.WeakValueDictionary[object, TwoForms] = weakref.WeakValueDictionary()  # in traces
        # A prepared weight lives as long as some executable that uses it does.
        self._shared: weakref.WeakValueDictionary[str, jax.Array] = weakref.WeakValueDictionary()
        self._held: weakref.WeakKeyDictionary[Preparation, dict[str, Tensor]] = weakref.WeakKeyDictionary()

    @cached_property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.arrays.values()))

    @cached_property
    def committed(self) -> list[jax.Array]:
        """One weight that is committed to a device, if any is. It decides where a program runs."""
        concrete = (x for x in self.arrays.values() if isinstance(x, jax.Array) and not is_traced(x))
        return [x for x in concrete if x.committed][:1]

    def raw(self, graph: Graph, context: Context) -> dict[str, Tensor]:
        """The weights that a graph reads, as arguments for a trace. A buffer has no gradient."""
        ops = (node.op for node in graph.nodes if isinstance(node.op, core.Weight))
        arrays = ((op, self._entering(op.name, context)) for op in ops)
        return {
            op.name: x if op.is_param or not is_traced(x) else jax.lax.stop_gradient(x) for op, x in arrays
        }

    def prepared(self, preparation: Preparation) -> dict[str, Tensor]:
        """The preparation's values that are frozen or need no tracer, in its order. Each is computed once."""
        if (held := self._held.get(preparation)) is not None:
            return held
        needs = preparation.weights
        found = {key: self._find(key, x.op) for key, x in preparation.values.items()}
        missing = [key for key, x in found.items() if x is None]
        missing = [key for key in missing if not any(is_traced(self.arrays[name]) for name in needs[key])]
        if missing:
            # The results outlive this call, so a new thread makes them: it has no trace or mesh around it.
            with ThreadPoolExecutor(1) as thread:
                made = thread.submit(self._compute, preparation, missing, jax.default_device.value).result()
            self._shared.update(made)
            found.update(made)
        return self._held.setdefault(preparation, {key: x for key, x in found.items() if x is not None})

    def _compute(self, preparation: Preparation, keys: Sequence[str], device: object) -> dict[str, jax.Array]:
        names = {name for key in keys for name in preparation.weights[key]}
        with jax.default_device(device):
            return preparation.compute(keys, {x: self._entering(x, preparation.context) for x in names})

    def _find(self, key: str, op: core.Op) -> Tensor | None:
        if isinstance(op, core.Weight) and isinstance(x := self.arrays[op.name], jax.Array):
            return None if is_traced(x) else x
        return self.frozen[key] if key in self.frozen else self._shared.get(key)

    def _entering(self, name: str, context: Context) -> Tensor:
        x = self.arrays[name]
        return types.whole(types.narrowed(x, context.dtype(x.dtype))) if isinstance(x, np.ndarray) else x
