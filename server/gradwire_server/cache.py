"""The server's cache: bounded in bytes, which clients share, though they never see each other's entries."""

import math
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

# The name of a client that has no token and no certificate starts with this.
ANONYMOUS = "connection "

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


@dataclass(slots=True)
class _Entry(Generic[Value]):
    value: Value
    nbytes: int
    last_use: float


class _Entries(OrderedDict[Key, _Entry[Value]]):
    """One owner's, from the least recently used to the most."""

    nbytes = 0


class Cache(Generic[Key, Value]):
    """For any thread. An entry lasts until room is needed, or until `expire` finds it unused for `seconds`.

    Where no `client` is given, all entries have one owner, and the least recently used makes room.
    """

    def __init__(self, capacity: int, seconds: float = math.inf) -> None:
        self.capacity = capacity
        self.nbytes = self.evictions = 0
        self._seconds = seconds
        self._owners: dict[str, _Entries[Key, Value]] = {}
        # Freeing a value can be slow, so each method keeps those that it removes until it has released this.
        self._lock = threading.Lock()

    def get(self, key: Key, client: str = "") -> Value | None:
        with self._lock:
            entries = self._owners.get(owner_of(client))
            if entries is None or (entry := entries.get(key)) is None:
                return None
            entries.move_to_end(key)
            entry.last_use = time.monotonic()
            return entry.value

    def peek(self, key: Key, client: str = "") -> Value | None:
        """As `get`, but it does not count as a use."""
        with self._lock:
            entries = self._owners.get(owner_of(client))
            return entries[key].value if entries and key in entries else None

    def keys_of(self, client: str = "") -> list[Key]:
        with self._lock:
            return list(self._owners.get(owner_of(client), ()))

    def nbytes_of(self, client: str) -> int:
        with self._lock:
            entries = self._owners.get(owner_of(client))
            return entries.nbytes if entries else 0

    def put(self, key: Key, value: Value, nbytes: int, client: str = "") -> None:
        """It replaces the key's value. One that is larger than the whole cache is not kept."""
        owner = owner_of(client)
        with self._lock:
            removed = [self._remove(key, owner)]
            if nbytes > self.capacity:
                return
            while self.nbytes + nbytes > self.capacity:
                fullest = self._fullest(owner, nbytes)
                removed.append(self._remove(next(iter(self._owners[fullest])), fullest))
                self.evictions += 1
            entries = self._owners.setdefault(owner, _Entries())
            entries[key] = _Entry(value, nbytes, time.monotonic())
            entries.nbytes += nbytes
            self.nbytes += nbytes

    def shrink(self, key: Key, freed_bytes: int, client: str = "") -> None:
        """Notes that the key's value has become smaller."""
        with self._lock:
            if (entries := self._owners.get(owner_of(client))) and key in entries:
                entries[key].nbytes -= freed_bytes
                entries.nbytes -= freed_bytes
                self.nbytes -= freed_bytes

    def drop(self, key: Key, client: str = "") -> None:
        with self._lock:
            _removed = self._remove(key, owner_of(client))

    def expire(self) -> None:
        oldest, removed = time.monotonic() - self._seconds, []
        with self._lock:
            for owner, entries in list(self._owners.items()):
                while entries and entries[key := next(iter(entries))].last_use < oldest:
                    removed.append(self._remove(key, owner))

    def _fullest(self, newcomer: str, nbytes: int) -> str:
        """Whoever would hold the most makes room, so one owner cannot push out all that another has."""
        return max(self._owners, key=lambda owner: self._owners[owner].nbytes + (nbytes if owner == newcomer else 0))

    def _remove(self, key: Key, owner: str) -> _Entry[Value] | None:
        entries = self._owners.get(owner)
        if entries is None or (entry := entries.pop(key, None)) is None:
            return None
        entries.nbytes -= entry.nbytes
        self.nbytes -= entry.nbytes
        if not entries:
            del self._owners[owner]
        return entry


def owner_of(client: str) -> str:
    """Anonymous clients count as one, since connections come and go. Only not knowing a key keeps them apart."""
    return "" if client.startswith(ANONYMOUS) else client
