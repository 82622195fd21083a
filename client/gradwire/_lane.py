"""A queue of calls with a bound on its RPCs in flight. What queues up meanwhile goes in the next one."""

import threading
from collections import deque
from collections.abc import Callable

from gradwire._call import Call
from gradwire._rpc import Outcome
from gradwire._threads import Workers


class Lane:
    def __init__(
        self,
        deliver: Callable[[list[Call]], list[tuple[Call, Outcome]]],
        workers: Workers,
        *,
        rpcs: int,
        pack_bytes: int = 0,
    ) -> None:
        self._deliver = deliver
        self._workers = workers
        self._free = rpcs
        self._pack_bytes = pack_bytes
        self._queue: deque[Call] = deque()
        self._lock = threading.Lock()

    def submit(self, call: Call, *, blocking: bool) -> None:
        with self._lock:
            # A caller that would only wait carries its own call, which saves two hops between threads.
            carry_here = blocking and self._free > 0 and not self._queue
            if not carry_here:
                self._queue.append(call)
            if not self._free:
                return
            self._free -= 1
        if carry_here:
            self._carry([call])
        else:
            self._workers.run(self._carry_next)

    def _carry_next(self) -> None:
        pack: list[Call] = []
        room = self._pack_bytes
        with self._lock:
            while self._queue and (not pack or room > 0):
                pack.append(self._queue.popleft())
                room -= _weight(pack[-1])
        self._carry(pack)

    def _carry(self, pack: list[Call]) -> None:
        try:
            outcomes = self._deliver(pack)
        finally:
            # Hand on before any callback runs: it may be slow, or make a call of its own.
            with self._lock:
                more = bool(self._queue)
                self._free += not more
            if more:
                self._workers.run(self._carry_next)
        for call, outcome in outcomes:
            call.end(outcome)


def _weight(call: Call) -> int:
    # However small it is, a call costs as much to handle as a few kilobytes.
    return max(call.plan.input_bytes, call.plan.result_bytes, 4096)
