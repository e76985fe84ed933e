"""The tensors that a model was loaded with, each held in one form only.

Once a weight has been prepared in a way that loses nothing, and nobody has asked for it as the file has it,
that packed form takes its place. The tensor can be made from it again exactly.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax

from onnx2jax.core.dtypes import Array, DType
from onnx2jax.runtime.inputs import Tensor, on_device


class Packed(NamedTuple):
    """A packed form, as the function that gives back its tensor, which has this type and device."""

    unpack: Callable[[], Array]
    dtype: DType
    device: object


class LoadedTensors:
    def __init__(self, arrays: Mapping[str, Tensor]) -> None:
        self._held: dict[str, Tensor | Packed] = dict(arrays)
        self._wanted: set[str] = set()
        self._lock = threading.Lock()

    def view(self, names: Iterable[str]) -> "Leaves":
        return Leaves(self, dict.fromkeys(names))

    def kept(self, name: str) -> Tensor:
        """A tensor, which from now on stays as it is."""
        with self._lock:
            self._wanted.add(name)
            tensor = self._held[name] = self.borrowed(name)
            return tensor

    def borrowed(self, name: str) -> Tensor:
        """A tensor, which may be made for this use alone."""
        if not isinstance(held := self._held[name], Packed):
            return held
        with jax.default_device(held.device):
            return on_device(held.unpack())

    def offer(self, name: str, packed: Packed) -> None:
        """Lets a packed form stand for a tensor, unless that has been asked for."""
        with self._lock:
            held = self._held[name]
            if name not in self._wanted and isinstance(held, jax.Array) and held.dtype == packed.dtype:
                self._held[name] = packed


class Leaves(Mapping[str, Tensor]):
    """Some of the loaded tensors. Reading one keeps it."""

    def __init__(self, tensors: LoadedTensors, names: Mapping[str, None]) -> None:
        self.tensors, self._names = tensors, names

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self.tensors.kept(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
