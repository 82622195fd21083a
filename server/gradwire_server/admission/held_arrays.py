"""The inputs that a call names by a key, for the server to store or to look up."""

import asyncio
import contextlib
from collections.abc import Iterable

from gradwire_graph.wire.calls import content_key
from gradwire_proto.errors import InvalidArgumentError, NotHeldError, TooLargeError
from gradwire_server.admission.holdings import Caller, Holdings, size_of_entry
from gradwire_server.admission.received import Received
from gradwire_server.backends.base import HeldTensor
from gradwire_server.cache import owner_of


class HeldArrays:
    """For use on the event loop only."""

    def __init__(self, holdings: Holdings) -> None:
        self._holdings = holdings
        self._uploads: dict[tuple[str, bytes], asyncio.Event] = {}

    def find(self, call: Received, caller: Caller) -> dict[str, HeldTensor]:
        """The tensors that a call names by key alone. It also checks that the others can be stored."""
        plan, found, missing, chunked = call.plan, {}, {}, set(call.chunked)
        capacity = self._holdings.cache.capacity
        for name, key in call.keys.items():
            spec = plan.specs[name]
            if size_of_entry(1, spec.nbytes) > capacity:
                raise TooLargeError(
                    f"{plan.op}: {name}, of shape {spec.shape}, takes {spec.nbytes:,} bytes; "
                    f"the server's limit on held tensors is {capacity:,} (--max-held-bytes)"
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
        """Once a call's contents have come and been checked: stores those that have keys, and makes them held ones."""
        added = {}
        for name, key in call.keys.items():
            if name not in call.held:
                tensor = HeldTensor(call.plan.specs[name], call.contents.pop(name))
                if not (known := self.claim(caller, key) if caller.holder else None):
                    self._holdings.store(caller, _entry_key(caller, key), {0: tensor})
                added[name] = known or tensor
        if added:
            call.held = {**call.held, **added}

    def claim(self, caller: Caller, key: bytes) -> HeldTensor | None:
        tensors = self._holdings.claim(caller, _entry_key(caller, key))
        return tensors[0] if tensors else None

    def release(self, caller: Caller, keys: Iterable[bytes], *, linger: bool) -> None:
        for key in keys:
            self._holdings.release(caller, _entry_key(caller, key), linger=linger)

    def _tensor_for(self, call: Received, name: str, caller: Caller) -> HeldTensor | None:
        tensor, spec = self.claim(caller, call.keys[name]), call.plan.specs[name]
        if tensor and tensor.spec != spec:
            raise InvalidArgumentError(f"{call.plan.op}: {name} is {spec}, but its key holds {tensor.spec}")
        return tensor


def check_keys(call: Received, caller: Caller, names: Iterable[str]) -> None:
    """On any thread. Otherwise one process could put other values under a key that the rest rely on."""
    for name in names if caller.holder else ():
        if name in call.keys and content_key(call.plan.specs[name], [call.contents[name]]) != call.keys[name]:
            raise InvalidArgumentError(
                f"{call.plan.op}: the contents of {name}, of shape {call.plan.specs[name].shape}, do not match its "
                "key; an array or its file has changed since it was held with copy=False"
            )


def _entry_key(caller: Caller, key: bytes) -> bytes:
    """A key that was never checked must not pass for a digest."""
    return (b"digest " if caller.holder else b"chosen ") + key
