"""A cache that clients share the bytes of, but not the entries."""

import time
from collections import OrderedDict
from typing import Generic, NamedTuple, TypeVar

from gradwire_server.cache import owner_of

_Value = TypeVar("_Value")


class _Entry(NamedTuple, Generic[_Value]):
    value: _Value
    nbytes: int
    last_use: float


class _Entries(OrderedDict[bytes, _Entry[_Value]]):
    """One owner's, from the least recently used to the most."""

    nbytes = 0


class ClientCache(Generic[_Value]):
    """For use on the event loop only. An entry lasts until `seconds` after its last use, or until room is needed."""

    def __init__(self, capacity: int, seconds: float) -> None:
        self.capacity = capacity
        self.nbytes = self.evictions = 0
        self._seconds = seconds
        self._owners: dict[str, _Entries[_Value]] = {}

    def get(self, client: str, key: bytes) -> _Value | None:
        entries = self._owners.get(owner_of(client))
        if entries is None or key not in entries:
            return None
        value, nbytes, _ = entries[key]
        entries[key] = _Entry(value, nbytes, time.monotonic())
        entries.move_to_end(key)
        return value

    def peek(self, client: str, key: bytes) -> _Value | None:
        """As `get`, but it does not count as a use."""
        entries = self._owners.get(owner_of(client))
        return entries[key].value if entries and key in entries else None

    def keys_of(self, client: str) -> list[bytes]:
        return list(self._owners.get(owner_of(client), ()))

    def put(self, client: str, key: bytes, value: _Value, nbytes: int) -> None:
        """A value that is larger than the whole cache is not kept."""
        owner = owner_of(client)
        self._drop(owner, key)
        if nbytes > self.capacity:
            return
        while self.nbytes + nbytes > self.capacity:
            # Whoever holds the most makes room, so one owner cannot push out all that another has.
            fullest = max(self._owners, key=lambda each: self._owners[each].nbytes + nbytes * (each == owner))
            self._drop(fullest, next(iter(self._owners[fullest])))
            self.evictions += 1
        entries = self._owners.setdefault(owner, _Entries())
        entries[key] = _Entry(value, nbytes, time.monotonic())
        entries.nbytes += nbytes
        self.nbytes += nbytes

    def drop(self, client: str, key: bytes) -> None:
        self._drop(owner_of(client), key)

    def expire(self) -> None:
        oldest = time.monotonic() - self._seconds
        for owner, entries in list(self._owners.items()):
            while entries and entries[key := next(iter(entries))].last_use < oldest:
                self._drop(owner, key)

    def _drop(self, owner: str, key: bytes) -> None:
        if (entries := self._owners.get(owner)) and key in entries:
            nbytes = entries.pop(key).nbytes
            entries.nbytes -= nbytes
            self.nbytes -= nbytes
            if not entries:
                del self._owners[owner]
