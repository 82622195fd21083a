"""A queue of calls with a bound on its RPCs in flight. What queues up meanwhile goes in the next one."""

import functools
import threading
from collections import deque
from collections.abc import Callable

from gradwire._calls.future import CallFuture, Outcome, settle
from gradwire._transport.threads import Workers


class SendQueue:
    def __init__(
        self,
        deliver: Callable[[list[CallFuture]], list[tuple[CallFuture, Outcome]]],
        workers: Workers,
        *,
        rpcs: int,
        pack_bytes: int = 0,
    ) -> None:
        self._deliver = deliver
        self._workers = workers
        self._rpcs = rpcs
        self._pack_bytes = pack_bytes
        self._queue: deque[CallFuture] = deque()
        # One for each RPC in flight. Unlike a count, a ticket is safe to hand back twice after a Ctrl-C.
        self._tickets: set[object] = set()
        self._lock = threading.Lock()

    def submit(self, call: CallFuture, *, may_carry: bool = False) -> None:
        try:
            self._queue.append(call)
            if len(self._tickets) >= self._rpcs:  # the next RPC to end will find it, so this needs no lock
                return
            with self._lock:
                if not self._queue or len(self._tickets) >= self._rpcs:
                    return
                self._tickets.add(call)
                # A caller that would only wait carries its own call, which saves two hops between threads.
                if carry_here := may_carry and self._queue[0] is call:
                    self._queue.popleft()
            if carry_here:
                self._carry([call], call)
            else:
                self._workers.run(functools.partial(self._carry_next, call))
        except BaseException:  # a Ctrl-C, or whatever else a signal's handler raises
            self._hand_back(call)
            raise

    def _carry_next(self, ticket: object) -> None:
        pack: list[CallFuture] = []
        room = self._pack_bytes
        with self._lock:
            while self._queue and (not pack or room > 0):
                pack.append(call := self._queue.popleft())
                room -= call.weight
        self._carry(pack, ticket)

    def _carry(self, pack: list[CallFuture], ticket: object) -> None:
        outcomes = self._deliver(pack)
        self._hand_back(ticket)  # before any callback runs: it may be slow, or make a call of its own
        settle(outcomes)

    def _hand_back(self, ticket: object) -> None:
        with self._lock:
            self._tickets.discard(ticket)
            if self._queue and len(self._tickets) < self._rpcs:
                self._workers.run(functools.partial(self._carry_next, ticket := object()))
                self._tickets.add(ticket)
