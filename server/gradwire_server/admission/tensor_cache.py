"""The tensors that clients have asked the server to hold. It is only a cache: a client sends again what it lacks."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradwire_graph.wire.calls import content_key
from gradwire_proto.errors import InvalidArgumentError, NotHeldError, TooLargeError
from gradwire_server.admission.received import Received
from gradwire_server.backends.base import HeldTensor
from gradwire_server.cache import Cache, owner_of
from gradwire_server.config import Config

# What an entry takes beyond its contents.
_ENTRY_BYTES = 1024
# Past so many holders, a tensor stays until it expires or is evicted.
_MAX_HOLDERS, _UNCOUNTED = 1024, ""
_LINGER_SECONDS = 5.0


class Caller(NamedTuple):
    client: str
    holder: str = ""  # one process of that client. With none, its keys are its own choice and are not shared.

    def entry_key(self, key: bytes) -> bytes:
        """A key that was never checked must not pass for a digest."""
        return (b"digest " if self.holder else b"chosen ") + key


@dataclass(slots=True)
class _Entry:
    tensor: HeldTensor
    holders: set[str] = field(default_factory=set)
    last_moment: float = math.inf  # if it has no holders


class TensorCache:
    """For use on the event loop only. A call in progress keeps its tensors, whatever is dropped from here."""

    def __init__(self, config: Config) -> None:
        self.cache = Cache[bytes, _Entry](config.max_held_bytes, config.hold_seconds)
        self._lingering: set[tuple[str, bytes]] = set()
        self._uploads: dict[tuple[str, bytes], asyncio.Event] = {}
        self._present: Counter[tuple[str, str]] = Counter()  # how many Keep RPCs each holder has open

    @property
    def nbytes(self) -> int:
        return self.cache.nbytes

    def find(self, call: Received, caller: Caller) -> dict[str, HeldTensor]:
        """The tensors that a call names by key alone. It also checks that the others can be stored."""
        plan, found, missing, chunked = call.plan, {}, {}, set(call.chunked)
        for name, key in call.keys.items():
            spec = plan.specs[name]
            if spec.nbytes + _ENTRY_BYTES > self.cache.capacity:
                raise TooLargeError(
                    f"{plan.op}: {name}, of shape {spec.shape}, takes {spec.nbytes:,} bytes; "
                    f"the server's limit on held tensors is {self.cache.capacity:,} (--max-held-bytes)"
                )
            if name in call.contents:
                check_keys(call, caller, [name])
            elif name not in chunked and (tensor := self._tensor_for(call, name, caller)):
                found[name] = tensor
            elif name not in chunked:
                missing[name] = key
        if missing:
            raise NotHeldError(f"{plan.op}: the server does not hold {', '.join(missing)}", tuple(missing.values()))
        return found

    async def start_upload(self, call: Received, caller: Caller, upload: contextlib.ExitStack) -> None:
        """Spares the call the chunked tensors that are here already, or that another call is bringing just now.

        Calls that bring any of the rest will wait in turn, until `upload` is closed.
        """
        if not caller.holder:
            return
        keys = {name: (owner_of(caller.client), call.keys[name]) for name in call.chunked if name in call.keys}
        while other := next((self._uploads[key] for key in keys.values() if key in self._uploads), None):
            await other.wait()
        found = {name: tensor for name in keys if (tensor := self._tensor_for(call, name, caller))}
        for key in {key for name, key in keys.items() if name not in found}:
            self._uploads[key] = asyncio.Event()
            upload.callback(lambda key: self._uploads.pop(key).set(), key)
        call.chunked = tuple([name for name in call.chunked if name not in found])
        call.held = {**call.held, **found}

    def complete(self, call: Received, caller: Caller) -> None:
        """Once a call's contents have come and been checked: stores those that have keys, and adds those found."""
        added = {}
        for name, key in call.keys.items():
            if (tensor := call.held.get(name)) is None:
                known = self._claim(caller, key) if caller.holder else None
                tensor = known or self._store(caller, key, HeldTensor(call.plan.specs[name], call.contents[name]))
                added[name] = tensor
            call.contents[name] = tensor.contents
        if added:
            call.held = {**call.held, **added}

    def release(self, caller: Caller, keys: Iterable[bytes], *, linger: bool) -> None:
        for key in keys:
            self._release(caller, caller.entry_key(key), linger)

    @contextlib.contextmanager
    def kept_for(self, caller: Caller, keys: Iterable[bytes]) -> Iterator[None]:
        """The holder counts as gone when the last such block ends."""
        for key in keys:
            self._claim(caller, key)
        self._present[holder := (owner_of(caller.client), caller.holder)] += 1
        try:
            yield
        finally:
            self._present[holder] -= 1
            if not self._present[holder]:
                del self._present[holder]
                for entry_key in self.cache.keys_of(caller.client):
                    self._release(caller, entry_key, linger=True)

    def expire(self) -> None:
        self.cache.expire()
        for client, key in list(self._lingering):
            if (entry := self.cache.peek(key, client)) is None or entry.holders:
                self._lingering.remove((client, key))
            elif entry.last_moment < time.monotonic():
                self.cache.drop(key, client)

    def _tensor_for(self, call: Received, name: str, caller: Caller) -> HeldTensor | None:
        tensor, spec = self._claim(caller, call.keys[name]), call.plan.specs[name]
        if tensor and tensor.spec != spec:
            raise InvalidArgumentError(f"{call.plan.op}: {name} is {spec}, but its key holds {tensor.spec}")
        return tensor

    def _claim(self, caller: Caller, key: bytes) -> HeldTensor | None:
        if (entry := self.cache.get(caller.entry_key(key), caller.client)) is None:
            return None
        if caller.holder not in entry.holders:
            entry.holders.add(caller.holder if len(entry.holders) < _MAX_HOLDERS else _UNCOUNTED)
        return entry.tensor

    def _store(self, caller: Caller, key: bytes, tensor: HeldTensor) -> HeldTensor:
        entry = _Entry(tensor, {caller.holder})
        self.cache.put(caller.entry_key(key), entry, tensor.spec.nbytes + _ENTRY_BYTES, caller.client)
        return tensor

    def _release(self, caller: Caller, entry_key: bytes, linger: bool) -> None:
        if (entry := self.cache.peek(entry_key, caller.client)) is None or caller.holder not in entry.holders:
            return
        entry.holders.remove(caller.holder)
        if linger:
            entry.last_moment = time.monotonic() + _LINGER_SECONDS
            self._lingering.add((caller.client, entry_key))
        elif not entry.holders:
            self.cache.drop(entry_key, caller.client)


def check_keys(call: Received, caller: Caller, names: Iterable[str]) -> None:
    """On any thread. Otherwise one process could put other values under a key that the rest rely on."""
    for name in names if caller.holder else ():
        if name in call.keys and content_key(call.plan.specs[name], [call.contents[name]]) != call.keys[name]:
            raise InvalidArgumentError(
                f"{call.plan.op}: the contents of {name}, of shape {call.plan.specs[name].shape}, do not match its "
                "key; an array or its file has changed since it was held with copy=False"
            )
