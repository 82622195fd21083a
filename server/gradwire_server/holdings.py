"""The tensors that clients have asked the server to hold. It is only a cache: a client sends again what it lacks."""

import time
from collections import OrderedDict
from collections.abc import Iterable

from gradwire_graph.wire.calls import Received
from gradwire_proto.errors import InvalidArgumentError, NotHeldError, TooLargeError
from gradwire_server.auth import is_anonymous
from gradwire_server.backends.base import HeldTensor
from gradwire_server.config import Config

# What an entry takes beyond its contents.
_ENTRY_BYTES = 1024


class _Shelf(OrderedDict[bytes, tuple[HeldTensor, float]]):
    """One owner's tensors by key, each with the time of its last use, oldest first."""

    nbytes = 0


class Holdings:
    """For use on the event loop only. A call in progress keeps its tensors, whatever is dropped from here."""

    def __init__(self, config: Config) -> None:
        self.nbytes = 0
        self._quota = config.max_held_bytes
        self._seconds = config.hold_seconds
        self._shelves: dict[str, _Shelf] = {}

    def find(self, call: Received, client: str) -> dict[str, HeldTensor]:
        """The tensors that a call names by key alone. It also checks that the others can be stored."""
        plan, shelf = call.plan, self._shelves.get(_owner(client), _Shelf())
        found, missing = {}, {}
        for name, key in call.keys.items():
            spec = plan.specs[name]
            if spec.nbytes + _ENTRY_BYTES > self._quota:
                raise TooLargeError(
                    f"{plan.op}: {name}, of shape {spec.shape}, takes {spec.nbytes:,} bytes; "
                    f"the server's limit on held tensors is {self._quota:,} (--max-held-bytes)"
                )
            if name in call.contents or name in call.chunked:
                continue
            if key not in shelf:
                missing[name] = key
            elif (tensor := shelf[key][0]).spec != spec:
                raise InvalidArgumentError(f"{plan.op}: {name} is {spec}, but its key holds {tensor.spec}")
            else:
                found[name], shelf[key] = tensor, (tensor, time.monotonic())
                shelf.move_to_end(key)
        if missing:
            raise NotHeldError(f"{plan.op}: the server does not hold {', '.join(missing)}", tuple(missing.values()))
        return found

    def complete(self, call: Received, client: str) -> dict[str, HeldTensor]:
        """Once a call's contents have come: stores those that have keys, and adds those that were found."""
        held: dict[str, HeldTensor] = dict(call.held)
        for name, key in call.keys.items():
            if name in call.held:
                call.contents[name] = held[name].contents
            else:
                held[name] = HeldTensor(call.plan.specs[name], call.contents[name])
                self._store(_owner(client), key, held[name])
        return held

    def release(self, client: str, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._drop(_owner(client), key)

    def expire(self) -> None:
        oldest = time.monotonic() - self._seconds
        for owner, shelf in list(self._shelves.items()):
            while shelf and shelf[key := next(iter(shelf))][1] < oldest:
                self._drop(owner, key)

    def _store(self, owner: str, key: bytes, tensor: HeldTensor) -> None:
        self._drop(owner, key)
        size = tensor.spec.nbytes + _ENTRY_BYTES
        while self.nbytes + size > self._quota:
            # Whoever holds the most makes room, so one owner cannot push out all that another has.
            fullest = max(self._shelves, key=lambda each: self._shelves[each].nbytes + size * (each == owner))
            self._drop(fullest, next(iter(self._shelves[fullest])))
        shelf = self._shelves.setdefault(owner, _Shelf())
        shelf[key] = tensor, time.monotonic()
        shelf.nbytes += size
        self.nbytes += size

    def _drop(self, owner: str, key: bytes) -> None:
        if (shelf := self._shelves.get(owner)) and key in shelf:
            size = shelf.pop(key)[0].spec.nbytes + _ENTRY_BYTES
            shelf.nbytes -= size
            self.nbytes -= size
            if not shelf:
                del self._shelves[owner]


def _owner(client: str) -> str:
    """Anonymous clients have one shelf, since connections come and go. Only the secrecy of a key keeps them apart."""
    return "" if is_anonymous(client) else client
