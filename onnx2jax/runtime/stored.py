"""A direct call's program in the cache on disk, from which a second process runs it with no tracing."""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import jax

from onnx2jax.core.kernels.ops import Kernel
from onnx2jax.lowering import disk
from onnx2jax.lowering.kernels import host
from onnx2jax.lowering.kernels.primitive import OrderedCode, kernel_calls
from onnx2jax.runtime.inputs import Tensor
from onnx2jax.runtime.variant import Variant


class _Entry(NamedTuple):
    program: bytes
    results: int
    kernels: list[tuple[Kernel, int]]  # each with the number of its operands


class StoredProgram:
    """A direct program's executables for the default device. `source` is called only to compile one."""

    def __init__(self, key: Hashable, source: Callable[[], Variant]) -> None:
        self._key, self._source = key, source
        self._loaded: dict[Hashable, tuple[Callable[..., Sequence[jax.Array]], object]] = {}

    def compiled_for(self, arrays: Sequence[Tensor]) -> Callable[..., Sequence[jax.Array]] | None:
        """The program for arrays like these, or None unless they are free to run on the default device."""
        device, placed = jax.local_devices()[0], [x for x in arrays if isinstance(x, jax.Array)]
        if jax.default_device.value not in (None, device) or any(x.committed for x in placed):
            return None
        if any(sharding.device_set != {device} for sharding in {x.sharding for x in placed}):
            return None
        kinds = tuple([(x.shape, x.dtype, getattr(x, "weak_type", False)) for x in arrays])
        if kinds not in self._loaded:
            self._loaded.setdefault(kinds, self._load(kinds, arrays))
        return self._loaded[kinds][0]

    def _load(
        self, kinds: Hashable, arrays: Sequence[Tensor]
    ) -> tuple[Callable[..., Sequence[jax.Array]], object]:
        """The executable, and what keeps the code of its kernels."""
        from jax.experimental.serialize_executable import deserialize_and_load, serialize

        device, fresh = jax.local_devices()[0], list[jax.stages.Compiled]()

        def make() -> _Entry:
            fresh.append((variant := self._source()).compiled(arrays))
            return _Entry(serialize(fresh[0])[0], len(variant.graph.outputs), kernel_calls(variant.graph))

        entry = disk.remembered(lambda: (self._key, kinds, _settings(device)), make)
        if fresh:
            return fresh[0], None
        code = OrderedCode(entry.kernels)
        trees = jax.tree.structure(((0,) * len(arrays), {})), jax.tree.structure([0] * entry.results)
        compiled = deserialize_and_load(entry.program, *trees, execution_devices=[device])
        return partial(_call_whole, compiled), code


def _call_whole(compiled: jax.stages.Compiled, *arrays: Tensor) -> Sequence[jax.Array]:
    """Calls a program that has been read back. Its constants are now NumPy's, which JAX would narrow."""
    with jax.enable_x64(True):
        results: Sequence[jax.Array] = compiled(*arrays)
    return results


def _settings(device: jax.Device) -> object:
    """What compiled code depends on, apart from its graph: the hardware, XLA's flags and JAX's options."""
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    options = sorted(x for x in jax.config.values.items() if "cache" not in x[0] and "log" not in x[0])
    return device.device_kind, device.client.platform_version, host.description(), flags, options
