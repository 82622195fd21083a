"""The tensors that clients have asked the server to hold. It is only a cache: a client sends again what it lacks."""

from collections.abc import Iterable

from gradwire_graph.wire.calls import Received
from gradwire_proto.errors import InvalidArgumentError, NotHeldError, TooLargeError
from gradwire_server.admission.client_cache import ClientCache
from gradwire_server.backends.base import HeldTensor
from gradwire_server.config import Config

# What an entry takes beyond its contents.
_ENTRY_BYTES = 1024


class TensorCache:
    """For use on the event loop only. A call in progress keeps its tensors, whatever is dropped from here."""

    def __init__(self, config: Config) -> None:
        self._cache = ClientCache[HeldTensor](config.max_held_bytes, config.hold_seconds)

    @property
    def nbytes(self) -> int:
        return self._cache.nbytes

    def find(self, call: Received, client: str) -> dict[str, HeldTensor]:
        """The tensors that a call names by key alone. It also checks that the others can be stored."""
        plan, found, missing, chunked = call.plan, {}, {}, set(call.chunked)
        for name, key in call.keys.items():
            spec = plan.specs[name]
            if spec.nbytes + _ENTRY_BYTES > self._cache.capacity:
                raise TooLargeError(
                    f"{plan.op}: {name}, of shape {spec.shape}, takes {spec.nbytes:,} bytes; "
                    f"the server's limit on held tensors is {self._cache.capacity:,} (--max-held-bytes)"
                )
            if name in call.contents or name in chunked:
                continue
            if (tensor := self._cache.get(client, key)) is None:
                missing[name] = key
            elif tensor.spec != spec:
                raise InvalidArgumentError(f"{plan.op}: {name} is {spec}, but its key holds {tensor.spec}")
            else:
                found[name] = tensor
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
                self._store(client, key, held[name])
        return held

    def release(self, client: str, keys: Iterable[bytes]) -> None:
        for key in keys:
            self._cache.drop(client, key)

    def expire(self) -> None:
        self._cache.expire()

    def _store(self, client: str, key: bytes, tensor: HeldTensor) -> None:
        self._cache.put(client, key, tensor, tensor.spec.nbytes + _ENTRY_BYTES)
