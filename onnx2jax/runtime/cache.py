"""The bounded cache, of which each model has one for its plans, and the process one for executables."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


class Cache(Generic[_Key, _Entry]):
    """Drops the entries unused for longest, until the costs of the rest fit its capacity, or one is left.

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
