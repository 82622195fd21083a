"""How the server is being used, for `Describe` and for the metrics."""

import math
import time

from gradwire_proto.v1 import service_pb2
from gradwire_server.admission.held_store import HeldStore
from gradwire_server.admission.program_cache import ProgramCache
from gradwire_server.backends import disk_cache

_AVERAGE_SECONDS = 1.0


class Usage:
    def __init__(self, held: HeldStore, programs: ProgramCache) -> None:
        self._held, self._programs = held.holdings.cache, programs
        self._in_progress, self._load, self._changed = 0, 0.0, time.monotonic()

    def count(self, messages: int) -> None:
        """On the event loop: 1 as the calls of a message are queued, and -1 as they end."""
        now = time.monotonic()
        self._load, self._changed = self._load_at(now), now
        self._in_progress += messages

    def read(self, client: str | None = None) -> service_pb2.Usage:
        """From any thread. A client is not told what others hold."""
        return service_pb2.Usage(
            load=self._load_at(time.monotonic()),
            held_bytes=self._held.nbytes if client is None else self._held.nbytes_of(client),
            held_evictions=self._held.evictions,
            program_bytes=self._programs.cache.nbytes,
            program_evictions=self._programs.cache.evictions,
            compiles=self._programs.compiles,
            program_hits=self._programs.hits,
            disk_hits=disk_cache.hits,
        )

    def _load_at(self, now: float) -> float:
        remembered = math.exp((self._changed - now) / _AVERAGE_SECONDS)
        return remembered * self._load + (1 - remembered) * self._in_progress
