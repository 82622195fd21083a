"""A cache with a limit in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Cache(Generic[Key, Value]):
    """It drops the least recently used entries to make room. Any thread may use it."""

    def __init__(self, limit_bytes: int) -> None:
        self.nbytes = 0
        self._limit = limit_bytes
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Key) -> Value | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Key, value: Value, nbytes: int) -> None:
        with self._lock:
            if nbytes > self._limit or key in self._entries:
                return
            self._entries[key] = value, nbytes
            self.nbytes += nbytes
            while self.nbytes > self._limit:
                self.nbytes -= self._entries.popitem(last=False)[1][1]
