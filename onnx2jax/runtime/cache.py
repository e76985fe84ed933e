"""The bounded cache behind every table of plans, compilations and prepared weights."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

_Key = TypeVar("_Key")
_Entry = TypeVar("_Entry")


class Cache(Generic[_Key, _Entry]):
    """Drops the entry unused for longest. Threads may compute an entry twice, but the first one stays."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[_Key, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: _Key) -> _Entry | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is not None:
                self._entries.move_to_end(key)
            return entry

    def add(self, key: _Key, entry: _Entry) -> _Entry:
        with self._lock:
            entry = self._entries.setdefault(key, entry)
            if len(self._entries) > self._capacity:
                self._entries.popitem(last=False)
            return entry
