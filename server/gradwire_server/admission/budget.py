"""An amount of something that clients share, and wait their turn for."""

import asyncio
from collections import deque
from typing import NamedTuple

from gradwire_proto.errors import UnavailableError
from gradwire_server.admission.refusal import Cause, RefusalError

# All clients together may have this many times as many waiting as one may.
_CROWD = 4


class _Extension(NamedTuple):
    client: str
    amount: int
    holding: int  # what its request has already, and keeps while it waits
    turn: asyncio.Future[None]


class Budget:
    """For use on the event loop only.

    No client holds more than `share`, unless in one piece. The next turn goes to the client that holds the
    least, and the others wait behind it, so neither a large request nor a modest client is ever starved.
    """

    def __init__(self, capacity: int, share: int, max_waiting: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.waiting = 0
        self._share = share
        self._max_waiting = max_waiting
        self._held: dict[str, int] = {}
        self._queues: dict[str, deque[tuple[int, asyncio.Future[None]]]] = {}
        self._extensions: deque[_Extension] = deque()

    async def take(self, client: str, amount: int) -> None:
        is_next = not self._queues and not self._extensions
        if is_next and self.used + amount <= self.capacity and self._within_share(client, amount):
            self._hold(client, amount)
            return
        queue = self._queues.get(client, ())
        if len(queue) >= self._max_waiting or self.waiting >= _CROWD * self._max_waiting:
            raise RefusalError(
                Cause.OVERLOADED,
                f"the server is overloaded: {self.waiting} RPCs are waiting, {len(queue)} of them this client's "
                "(--max-waiting); retry after a pause",
            )
        turn = asyncio.get_running_loop().create_future()
        self._queues.setdefault(client, deque()).append(request := (amount, turn))
        self.waiting += 1
        self._grant()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled() and turn.exception() is None:
                self.give(client, amount)
            elif request in self._queues.get(client, ()):
                self._remove(client, request)
                self._grant()
            raise

    async def extend(self, client: str, amount: int, holding: int) -> None:
        """Takes more for a request that is under way. It goes before those that have yet to start, whatever its share.

        Raises UnavailableError if all that is in use belongs to requests that are waiting like this one.
        """
        turn = asyncio.get_running_loop().create_future()
        self._extensions.append(_Extension(client, amount, holding, turn))
        self._grant()
        try:
            await turn
        except asyncio.CancelledError:
            if turn.cancelled():
                self._grant()
            elif turn.exception() is None:
                self.give(client, amount)
            raise

    def give(self, client: str, amount: int) -> None:
        self._hold(client, -amount)
        if self._queues or self._extensions:
            self._grant()

    def refuse_waiting(self, cause: Cause, message: str) -> None:
        for queue in self._queues.values():
            for _, turn in queue:
                if not turn.done():
                    turn.set_exception(RefusalError(cause, message))
        self._queues, self.waiting = {}, 0

    def _grant_extensions(self) -> None:
        waiting = deque[_Extension]()
        for each in self._extensions:
            if each.turn.cancelled():
                continue
            if self.used + each.amount <= self.capacity:
                self._hold(each.client, each.amount)
                each.turn.set_result(None)
            else:
                waiting.append(each)
        if waiting and sum(each.holding for each in waiting) >= self.used:
            # Nothing will be given back unless one of them gives up.
            waiting.remove(latest := next(each for each in reversed(waiting) if each.holding))
            latest.turn.set_exception(UnavailableError("the server has no memory to spare for this call now"))
        self._extensions = waiting

    def _grant(self) -> None:
        if self._extensions:
            self._grant_extensions()
        while not self._extensions and (client := self._whose_turn()) is not None:
            request = self._queues[client][0]
            amount, turn = request
            if not turn.cancelled():
                if self.used + amount > self.capacity:
                    return
                self._hold(client, amount)
                turn.set_result(None)
                self._queues[client] = self._queues.pop(client)  # to the back, among those that hold as much
            self._remove(client, request)

    def _whose_turn(self) -> str | None:
        clients = [client for client, queue in self._queues.items() if self._within_share(client, queue[0][0])]
        return min(clients, key=lambda client: self._held.get(client, 0), default=None)

    def _within_share(self, client: str, amount: int) -> bool:
        return client not in self._held or self._held[client] + amount <= self._share

    def _hold(self, client: str, amount: int) -> None:
        self.used += amount
        if held := self._held.pop(client, 0) + amount:
            self._held[client] = held

    def _remove(self, client: str, request: tuple[int, asyncio.Future[None]]) -> None:
        self._queues[client].remove(request)
        self.waiting -= 1
        if not self._queues[client]:
            del self._queues[client]
