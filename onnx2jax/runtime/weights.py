"""A model's weights, and what has been prepared from them."""

import weakref
from collections.abc import Mapping

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering import types
from onnx2jax.lowering.sub_byte import CARRIERS
from onnx2jax.reader.external import unmapped
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.variant import Prepared, Variant


def to_leaf(array: Array, float_type: dtypes.DType | None) -> Tensor:
    """A weight on the default device. One that JAX would have to narrow with loss stays a NumPy array."""
    if (
        float_type is not None
        and array.dtype in dtypes.STANDARD_FLOATS
        and float_type.itemsize > array.itemsize
    ):
        array = array.astype(types.runtime_dtype(float_type))
    if array.dtype in CARRIERS:
        array = array.astype(CARRIERS[array.dtype])
    if array.dtype.kind in "fc" and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return read_only(array.copy())
    with jax.core.eval_context():
        leaf: jax.Array = jax.device_put(unmapped(array))
        return leaf.block_until_ready()


def read_only(array: Array) -> Array:
    """For a NumPy leaf, which `Model.params` hands out."""
    array.flags.writeable = False
    return array


class Weights:
    """`arrays` and `frozen` are a Model's leaves, and may be tracers. The rest is a cache."""

    def __init__(self, arrays: Mapping[str, Tensor], frozen: Mapping[str, Tensor]) -> None:
        self.arrays = arrays
        self.frozen = frozen
        # A prepared weight lives as long as some variant that uses it does.
        self._shared: weakref.WeakValueDictionary[tuple[str, bool], jax.Array] = weakref.WeakValueDictionary()
        self._held: weakref.WeakKeyDictionary[Variant, dict[bool, dict[str, Tensor]]] = (
            weakref.WeakKeyDictionary()
        )

    def any_traced(self) -> bool:
        return any(map(is_traced, (*self.arrays.values(), *self.frozen.values())))

    def prepared(self, variant: Variant) -> dict[str, Tensor]:
        """Those of the variant's prepared weights that are frozen or need no tracer, computed once."""
        x64 = jax.enable_x64.value
        held = self._held.setdefault(variant, {})
        if x64 not in held:
            found: dict[str, Tensor] = {}
            missing: list[Prepared] = []
            for p in variant.prepared:
                if (array := self._find(p, x64)) is not None:
                    found[p.key] = array
                elif not any(is_traced(self.arrays[name]) for name in p.weights):
                    missing.append(p)
            if missing:
                with jax.core.eval_context():
                    for p, result in zip(
                        missing, variant.prepare(missing, self._narrowed(missing)), strict=True
                    ):
                        found[p.key] = self._shared[p.key, x64] = result
            held[x64] = found
        return held[x64]

    def _find(self, prepared: Prepared, x64: bool) -> Tensor | None:
        op = prepared.value.op
        if isinstance(op, core.Weight) and isinstance(self.arrays[op.name], jax.Array):
            return self.arrays[op.name]
        if prepared.key in self.frozen:
            return self.frozen[prepared.key]
        return self._shared.get((prepared.key, x64))

    def _narrowed(self, wanted: list[Prepared]) -> dict[str, Tensor]:
        arrays = {name: self.arrays[name] for p in wanted for name in p.weights}
        return {
            name: types.narrowed(x, np.dtype(jax.dtypes.canonicalize_dtype(x.dtype)))
            if isinstance(x, np.ndarray)
            else x
            for name, x in arrays.items()
        }
