"""A model's weights, and what has been prepared from them."""

import weakref
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeAlias

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Value, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.core.memory import aligned_copy
from onnx2jax.lowering import Context, types
from onnx2jax.lowering.inference import TwoForms
from onnx2jax.rewrite.target import core_count
from onnx2jax.runtime.heap import trim_heap
from onnx2jax.runtime.inputs import Tensor, is_sharded, is_traced
from onnx2jax.runtime.loaded import Leaves
from onnx2jax.runtime.prepared import Preparation
from onnx2jax.runtime.unpacking import as_packed

_MAX_THREADS = 4  # each holds one weight twice while it packs it
_COPIED_TOGETHER, _WORTH_A_THREAD = 16, 2**22  # weights, and their bytes
Shortcut: TypeAlias = Callable[..., Sequence[object]]


def owned(arrays: dict[str, Array], names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """Takes these arrays out, for JAX to adopt. A read-only one is copied, since its file may change.

    Threads copy a few at a time, so that the host need not hold all the weights of another device.
    """

    def take(name: str) -> tuple[str, Array]:
        array = arrays.pop(name)
        return name, array if array.flags.writeable else aligned_copy(array)

    with ThreadPoolExecutor(min(core_count(), _MAX_THREADS)) as threads:
        for start in range(0, len(names), _COPIED_TOGETHER):
            group = names[start : start + _COPIED_TOGETHER]
            is_large = sum(arrays[name].nbytes for name in group) >= _WORTH_A_THREAD
            yield from (threads.map if is_large else map)(take, group)


def to_leaf(
    array: Array, float_type: dtypes.DType | None, sharding: jax.sharding.Sharding | None = None
) -> Tensor:
    """Puts an `owned` weight on its devices. A double that `dtype=` would round stays whole, in NumPy."""
    is_float = array.dtype in dtypes.STANDARD_FLOATS
    if is_float and float_type is not None and float_type.itemsize > array.itemsize:
        array = array.astype(types.edge_dtype(float_type))
    is_double = array.dtype.kind in "fc" and types.is_wide(array.dtype)
    if is_double and float_type == dtypes.FLOAT32 and not jax.enable_x64.value:
        return read_only(array)
    held = array if is_double else array.astype(types.edge_dtype(array.dtype), copy=False)
    with jax.core.eval_context(), jax.enable_x64(is_double or jax.enable_x64.value):
        leaf: jax.Array = jax.device_put(held, sharding)
        return leaf.block_until_ready()


def read_only(array: Array) -> Array:
    """Protects a NumPy leaf, which `Model.params` hands out."""
    array.flags.writeable = False
    return array


class Weights:
    """The owner of a model's weights and their prepared forms. `arrays` and `frozen` may hold tracers."""

    def __init__(
        self, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor], frozen: Mapping[str, Tensor]
    ) -> None:
        self.arrays: Mapping[str, Tensor] = ChainMap(params, buffers)  # type: ignore[arg-type]
        self.frozen = frozen
        # Loaded tensors are concrete and are not committed, so there is no need to look at them.
        self._loaded = {name: x.tensors for x in (params, buffers) if isinstance(x, Leaves) for name in x}
        self._others = [x for own in (params, buffers) if not isinstance(own, Leaves) for x in own.values()]
        self.is_traced = any(map(is_traced, (*self._others, *frozen.values())))
        self.shortcuts: dict[Hashable, Shortcut] = {}  # by the kinds of a call's arguments
        self.forms: weakref.WeakValueDictionary[object, TwoForms] = weakref.WeakValueDictionary()  # in traces
        # A prepared weight lives as long as some executable that uses it does.
        self._shared: weakref.WeakValueDictionary[str, jax.Array] = weakref.WeakValueDictionary()
        self._held: weakref.WeakKeyDictionary[Preparation, dict[str, Tensor]] = weakref.WeakKeyDictionary()

    @cached_property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self._others))

    @cached_property
    def committed(self) -> list[jax.Array]:
        """One weight that is committed to a device, if any is. It decides where a program runs."""
        concrete = (x for x in self._others if isinstance(x, jax.Array) and not is_traced(x))
        return [x for x in concrete if x.committed][:1]

    def has_tracer(self, name: str) -> bool:
        return name not in self._loaded and is_traced(self.arrays[name])

    def raw(self, graph: Graph, context: Context) -> dict[str, Tensor]:
        """The weights that a graph reads, as arguments for a trace. A buffer has no gradient."""
        ops = (node.op for node in graph.nodes if isinstance(node.op, core.Weight))
        arrays = ((op, _entering(self.arrays[op.name], context)) for op in ops)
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
        missing = [key for key in missing if not any(map(self.has_tracer, needs[key]))]
        if missing:
            made = self._compute(preparation, missing)
            self._shared.update(made)
            found.update(made)
            trim_heap()
        return self._held.setdefault(preparation, {key: x for key, x in found.items() if x is not None})

    def _compute(self, preparation: Preparation, keys: Sequence[str]) -> dict[str, jax.Array]:
        """Computes values in new threads, which have no trace or mesh around them."""
        device = jax.default_device.value

        def weight(name: str) -> Tensor:
            x = self._loaded[name].borrowed(name) if name in self._loaded else self.arrays[name]
            return _entering(x, preparation.context)

        def in_numpy(keys: Sequence[str]) -> dict[str, jax.Array]:
            with jax.default_device(device):
                results = preparation.in_numpy(keys, weight)
            self._offer(preparation, results)
            return results

        def in_xla(keys: Sequence[str]) -> dict[str, jax.Array]:
            results = dict[str, jax.Array]()
            with jax.default_device(device):
                for some in preparation.in_xla(keys, weight):
                    results |= some
                    # Even where it only moves a float, XLA may flush a tiny one to zero.
                    self._offer(preparation, {key: x for key, x in some.items() if x.dtype.kind in "iu"})
            return results

        groups = defaultdict(list)  # values of the same weights may share steps
        for key in keys:
            groups[preparation.weights[key] or key].append(key)
        with ThreadPoolExecutor(min(core_count(), _MAX_THREADS)) as threads:
            made = {key: x for found in threads.map(in_numpy, groups.values()) for key, x in found.items()}
            return made | threads.submit(in_xla, [key for key in keys if key not in made]).result()

    def _offer(self, preparation: Preparation, results: Mapping[str, jax.Array]) -> None:
        """Lets the results stand for the loaded weights of which they hold all."""
        by_weights = defaultdict[tuple[str, ...], dict[Value, jax.Array]](dict)
        for key, result in results.items():
            by_weights[preparation.weights[key]][preparation.values[key]] = result
        for names, prepared in by_weights.items():
            if len(names) == 1 and names[0] in self._loaded and (packed := as_packed(prepared)):
                self._loaded[names[0]].offer(names[0], packed)

    def _find(self, key: str, op: core.Op) -> Tensor | None:
        if isinstance(op, core.Weight) and isinstance(x := self.arrays[op.name], jax.Array):
            return None if is_traced(x) else x
        return self.frozen[key] if key in self.frozen else self._shared.get(key)


def _entering(x: Tensor, context: Context) -> Tensor:
    return types.whole(types.narrowed(x, context.dtype(x.dtype))) if isinstance(x, np.ndarray) else x
