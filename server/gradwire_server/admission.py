"""Which calls the server takes, and when there is memory for them."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import AsyncIterator

from gradwire_proto.errors import TooLargeError
from gradwire_proto.rules.base import Plan
from gradwire_server.config import Config
from gradwire_server.job import bytes_needed


class Admission:
    """For use on the event loop only."""

    def __init__(self, config: Config) -> None:
        self.max_queued_bytes = self._free = config.max_queued_bytes
        self.max_call_bytes = min(config.max_call_bytes, config.max_queued_bytes)
        self._flag = "--max-call-bytes" if config.max_call_bytes <= config.max_queued_bytes else "--max-queued-bytes"
        self._waiting: deque[tuple[int, asyncio.Future[None]]] = deque()
        self._bytes_needed = functools.lru_cache(maxsize=4096)(bytes_needed)

    def check(self, plan: Plan, extra_bytes: int = 0) -> int:
        """The memory that a call needs. Nothing has been allocated for it yet."""
        needed = self._bytes_needed(plan) + extra_bytes
        if needed > self.max_call_bytes:
            shapes = ", ".join(f"{name} {spec.shape}" for name, spec in plan.specs.items())
            raise TooLargeError(
                f"{plan.op}: with {shapes}, the inputs, result and workspace take {needed:,} bytes; "
                f"the server's limit is {self.max_call_bytes:,} ({self._flag})"
            )
        return needed

    @contextlib.asynccontextmanager
    async def reserve(self, nbytes: int) -> AsyncIterator[None]:
        """Hold `nbytes` of the budget. Callers are served in order, so a large one is never starved."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append((nbytes, turn))
        self._grant()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._free += nbytes
            self._grant()

    def _grant(self) -> None:
        while self._waiting:
            nbytes, turn = self._waiting[0]
            if not turn.cancelled():
                if nbytes > self._free:
                    return
                self._free -= nbytes
                turn.set_result(None)
            self._waiting.popleft()
