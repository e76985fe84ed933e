"""The owner of what a model or a decoder has planned and compiled. All of it goes when its owner does."""

import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar, cast

from onnx2jax.core import Graph

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")

MAX_PLANNED_NODES = 2**18  # core nodes in one store's plans, at about half a kilobyte each
# Compiled code holds memory mappings, of which Linux allows a process 65,530. So this limit is shared by all
# stores, and an executable is weighed by its core nodes, which the mappings grow with.
MAX_COMPILED_NODES = 2**16


class Lru(Generic[_Key, _Entry]):
    """A cache that drops the entries unused for longest, until the rest fit its capacity or one is left.

    Threads may compute an entry twice, but the first one stays.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: dict[_Key, tuple[_Entry, int]] = {}  # from the least recently used on
        self._lock = threading.RLock()  # the garbage collector may call `discard` at any moment

    def get(self, key: _Key) -> _Entry | None:
        with self._lock:
            if (found := self._entries.pop(key, None)) is None:
                return None
            self._entries[key] = found
            return found[0]

    def add(self, key: _Key, entry: _Entry, cost: int = 1) -> _Entry:
        with self._lock:
            if (known := self.get(key)) is not None:
                return known
            self._entries[key] = entry, cost
            self._room -= cost
            while self._room < 0 and len(self._entries) > 1:
                self._drop(next(iter(self._entries)))
            return entry

    def discard(self, is_dead: Callable[[_Key], bool]) -> None:
        with self._lock:
            for key in filter(is_dead, list(self._entries)):
                self._drop(key)

    def _drop(self, key: _Key) -> None:
        _, cost = self._entries.pop(key, (None, 0))
        self._room += cost


COMPILED: Lru[tuple["weakref.ref[Store]", Hashable], object] = Lru(MAX_COMPILED_NODES)
_STORES: "weakref.WeakValueDictionary[Hashable, Store]" = weakref.WeakValueDictionary()


class Store:
    """Holds plans itself, and compiled code in the process's one cache. No entry may refer back to it."""

    def __init__(self, key: Hashable = None) -> None:
        self._key = key
        self.plans: Lru[Hashable, object] = Lru(MAX_PLANNED_NODES)
        self.graphs: weakref.WeakValueDictionary[str, Graph] = weakref.WeakValueDictionary()  # by digest
        self._owner = weakref.ref(self)
        weakref.finalize(self, COMPILED.discard, lambda key: key[0]() is None).atexit = False

    def planned(self, key: Hashable, make: Callable[[], _Entry], nodes: int = 1) -> _Entry:
        """The entry for a key, which is made on first use and costs so many nodes."""
        known = self.plans.get(key)
        return cast(_Entry, self.plans.add(key, make(), nodes) if known is None else known)

    def compiled(self, key: Hashable, make: Callable[[], _Entry], nodes: Callable[[], int]) -> _Entry:
        """The entry for a key that holds compiled code, which is made on first use."""
        if (known := COMPILED.get((self._owner, key))) is None:
            known = COMPILED.add((self._owner, key), make(), nodes())
        return cast(_Entry, known)

    def __reduce__(self) -> tuple[object, ...]:
        return store_for, (self._key,)


def store_for(key: Hashable) -> Store:
    """The store that all live models or decoders with this key share."""
    return _STORES.get(key) or _STORES.setdefault(key, Store(key))
