"""What the server holds for its clients, and which of their processes still need each entry.

It is only a cache. A client sends again an array that it lacks, and computes again a result.
"""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradwire_server.backends.base import HeldTensor
from gradwire_server.cache import Cache, owner_of
from gradwire_server.config import Config

# What an entry takes beyond its tensors, and what each of those takes beyond its contents.
_ENTRY_BYTES, _TENSOR_BYTES = 512, 512
# Past so many holders, an entry stays until it expires or is evicted.
_MAX_HOLDERS, _UNCOUNTED = 1024, ""
_LINGER_SECONDS = 5.0


class Caller(NamedTuple):
    client: str
    holder: str = ""  # one process of that client. With none, its keys are its own choice and are not shared.


@dataclass(slots=True)
class _Entry:
    tensors: dict[int, HeldTensor]  # the results of one call by their positions, or one array at position 0
    holders: set[str]
    last_moment: float = math.inf  # if it has no holders


def size_of_entry(tensors: int, contents_bytes: int) -> int:
    return _ENTRY_BYTES + tensors * _TENSOR_BYTES + contents_bytes


class Holdings:
    """For use on the event loop only. A call in progress keeps its tensors, whatever is dropped from here."""

    def __init__(self, config: Config) -> None:
        self.cache = Cache[bytes, _Entry](config.max_held_bytes, config.hold_seconds)
        self._lingering: set[tuple[str, bytes]] = set()
        self._present: Counter[tuple[str, str]] = Counter()  # how many Keep RPCs each holder has open

    def claim(self, caller: Caller, key: bytes) -> dict[int, HeldTensor] | None:
        """The entry's tensors, if it is here. The caller now counts among its holders."""
        if (entry := self.cache.get(key, caller.client)) is None:
            return None
        if caller.holder not in entry.holders:
            entry.holders.add(caller.holder if len(entry.holders) < _MAX_HOLDERS else _UNCOUNTED)
        return entry.tensors

    def store(self, caller: Caller, key: bytes, tensors: dict[int, HeldTensor]) -> None:
        nbytes = size_of_entry(len(tensors), sum([tensor.spec.nbytes for tensor in tensors.values()]))
        self.cache.put(key, _Entry(tensors, {caller.holder}), nbytes, caller.client)

    def release(self, caller: Caller, key: bytes, *, linger: bool) -> None:
        """The entry goes once it has no other holder."""
        if (entry := self.cache.peek(key, caller.client)) is None or caller.holder not in entry.holders:
            return
        entry.holders.remove(caller.holder)
        if linger:
            entry.last_moment = time.monotonic() + _LINGER_SECONDS
            self._lingering.add((caller.client, key))
        elif not entry.holders:
            self.cache.drop(key, caller.client)

    def drop_tensors(self, caller: Caller, key: bytes, positions: Iterable[int]) -> None:
        if (entry := self.cache.peek(key, caller.client)) is None:
            return
        dropped = [tensor for position in positions if (tensor := entry.tensors.pop(position, None))]
        self.cache.shrink(key, sum([_TENSOR_BYTES + tensor.spec.nbytes for tensor in dropped]), caller.client)
        if not entry.tensors:
            self.cache.drop(key, caller.client)

    @contextlib.contextmanager
    def kept_for(self, caller: Caller) -> Iterator[None]:
        """The holder counts as gone when the last such block ends."""
        self._present[holder := (owner_of(caller.client), caller.holder)] += 1
        try:
            yield
        finally:
            self._present[holder] -= 1
            if not self._present[holder]:
                del self._present[holder]
                for key in self.cache.keys_of(caller.client):
                    self.release(caller, key, linger=True)

    def expire(self) -> None:
        self.cache.expire()
        for client, key in list(self._lingering):
            if (entry := self.cache.peek(key, client)) is None or entry.holders:
                self._lingering.remove((client, key))
            elif entry.last_moment < time.monotonic():
                self.cache.drop(key, client)
