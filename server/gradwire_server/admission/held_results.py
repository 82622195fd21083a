"""The results that calls leave on the server. Those of one call are one entry, and so are evicted together."""

import os
from collections.abc import Iterable, Sequence

from gradwire_graph.wire.reading import Incoming
from gradwire_proto.errors import InvalidArgumentError, NotHeldError, TooLargeError
from gradwire_server.admission.holdings import Caller, Holdings, size_of_entry
from gradwire_server.admission.received import Received
from gradwire_server.backends.base import HeldTensor
from gradwire_server.cache import Cache

_SERVER_ID_BYTES = 8
_EARLY_RELEASES_KEPT = 4096


class HeldResults:
    """For use on the event loop only."""

    def __init__(self, holdings: Holdings) -> None:
        self.server_id = os.urandom(_SERVER_ID_BYTES)
        self._holdings = holdings
        # A client that gives up on a call releases its results, perhaps before they are there.
        self._early_releases = Cache[bytes, bool](_EARLY_RELEASES_KEPT)

    def check_server(self, call: Incoming) -> None:
        if call.names.server_id not in (b"", self.server_id):
            raise NotHeldError(f"{call.form.source.op}: the call is meant for another server", server_id=self.server_id)

    def find(self, call: Received, caller: Caller) -> dict[str, HeldTensor]:
        """The results that a call reads. It also checks that its own can be stored."""
        if call.form.hold:
            self._check_size(call)
        plan, reads = call.plan, call.names.reads
        entries = [self.claim(caller, name) or {} for name in reads]
        found, missing = {}, {}
        for name, (index, position) in call.form.references.items():
            if index >= len(reads):
                raise InvalidArgumentError(
                    f"{plan.op}: {name} refers to call {index}, but reads has {len(reads)} names"
                )
            if (tensor := entries[index].get(position)) is None:
                missing[reads[index]] = name
                continue
            spec = plan.specs[name]
            if tensor.spec.shape != spec.shape or tensor.spec.dtype != spec.dtype:
                raise InvalidArgumentError(f"{plan.op}: {name} is {spec}, but its held result is {tensor.spec}")
            found[name] = tensor
        if missing:
            raise NotHeldError(f"{plan.op}: the server does not hold {', '.join(missing.values())}", tuple(missing))
        return found

    def store(self, caller: Caller, name: bytes, results: dict[int, HeldTensor]) -> None:
        if not self._early_releases.peek(name, caller.client):
            self._holdings.store(caller, _entry_key(name), results)

    def claim(self, caller: Caller, name: bytes) -> dict[int, HeldTensor] | None:
        return self._holdings.claim(caller, _entry_key(name))

    def release(self, caller: Caller, releases: Iterable[tuple[bytes, Sequence[int]]]) -> None:
        for name, positions in releases:
            if positions:
                self._holdings.drop_tensors(caller, _entry_key(name), positions)
            elif self._holdings.cache.peek(_entry_key(name), caller.client):
                self._holdings.cache.drop(_entry_key(name), caller.client)
            else:
                self._early_releases.put(name, True, 1, caller.client)

    def _check_size(self, call: Received) -> None:
        nbytes = size_of_entry(len(call.form.hold), call.plan.result_bytes - call.sent.result_bytes)
        if nbytes > (capacity := self._holdings.cache.capacity):
            raise TooLargeError(
                f"{call.plan.op}: the results to hold take {nbytes:,} bytes; "
                f"the server's limit on held tensors is {capacity:,} (--max-held-bytes)"
            )


def _entry_key(name: bytes) -> bytes:
    return b"result " + name
