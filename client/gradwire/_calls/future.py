"""A call in progress: a future with a deadline."""

import _thread
import asyncio
import contextlib
import logging
import queue
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, NamedTuple, TypeAlias

from gradwire._calls.request import Request
from gradwire_proto.v1 import service_pb2

Outcome: TypeAlias = Any  # what the call returns, or an Exception

_log = logging.getLogger("concurrent.futures")


class Timeouts(NamedTuple):
    total: float
    connect: float


class Clock(NamedTuple):
    """When something was asked for, by time.monotonic, and how long it may take."""

    start: float
    timeouts: Timeouts

    @classmethod
    def starting(cls, timeouts: Timeouts) -> "Clock":
        return cls(time.monotonic(), timeouts)

    def allowed(self, answered: bool) -> float:
        """The seconds allowed, which are fewer until a server has answered once."""
        return self.timeouts.total if answered else min(self.timeouts)

    def deadline(self, answered: bool = True) -> float:
        return self.start + self.allowed(answered)


class CallFuture(Future[Any]):
    """It counts as pending until it ends, so it can be cancelled even while a server works on it.

    A plain future's Condition would be a third of a small call's cost, and a Ctrl-C inside it could leave it locked.
    So this has a bare lock, and keeps the state and the waiters that `concurrent.futures.wait` reads.
    """

    _exception = None
    timing: service_pb2.Timing | None = None
    profile: service_pb2.Profile | None = None
    notice: service_pb2.Notice | None = None
    blocking = False  # whether its caller is waiting for it, and not holding it as a future

    def __init__(
        self, request: Request, message: bytes, start: float, timeouts: Timeouts, on_end: Callable[["CallFuture"], None]
    ) -> None:
        # `concurrent.futures.wait` takes the lock by this name.
        self._condition = _thread.RLock()  # type: ignore[assignment]
        self._state, self._result, self._waiters = PENDING, None, []
        self._awaiter: asyncio.Future[None] | None = None
        self._callbacks: list[Callable[[Future[Any]], object]] = []
        self._timeouts = timeouts
        self._on_end = on_end
        self.plan = plan = request.plan
        self.request: Request | None = request  # these two are dropped at the end: callers keep futures
        self.message: bytes | None = message
        self.ended = False  # as `done()`, but it takes no lock
        self.deadline = start + timeouts.total
        # What it counts for in a pack. However small it is, a call costs as much to handle as a few kilobytes.
        self.weight = max(plan.input_bytes, plan.result_bytes, 4096)

    @property
    def clock(self) -> Clock:
        return Clock(self.deadline - self._timeouts.total, self._timeouts)

    def restart_clock(self) -> None:
        """Gives it its whole timeout again."""
        self.deadline = time.monotonic() + self._timeouts.total

    def result(self, timeout: float | None = None) -> Any:
        if self._result is not None:  # most results are asked for after they have come
            return self._result
        self._wait(timeout)
        try:
            return super().result()
        finally:
            del self  # or the error's traceback would make a cycle with it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception()

    async def awaited(self) -> Any:
        """As `asyncio.wrap_future`, for one task, except that calls which end together wake its event loop once."""
        self._awaiter = asyncio.Future()
        try:
            if not self.ended:
                await self._awaiter
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        with self._condition:
            if not self.ended:
                self._callbacks.append(fn)
                return
        self._call_back(fn)

    def cancel(self) -> bool:
        if self._end(CANCELLED_AND_NOTIFIED):
            _announce([self])
        return self.cancelled()

    def set_result(self, result: Any) -> None:
        if self.ended:
            raise InvalidStateError(f"{self!r} has ended")
        settle([(self, result)])

    def set_exception(self, exception: BaseException | None) -> None:
        self.set_result(exception)

    def _wait(self, timeout: float | None) -> None:
        sleeper = _Sleeper()
        with self._condition:
            if self.ended:
                return
            self._waiters.append(sleeper)  # type: ignore[arg-type]
        try:
            sleeper.get(timeout=timeout and max(timeout, 0))
        except queue.Empty:
            raise TimeoutError from None
        finally:
            with self._condition:
                self._waiters.remove(sleeper)  # type: ignore[arg-type]

    def _end(self, state: str, outcome: Outcome = None) -> bool:
        """False if a result, a timeout or a cancellation got there first."""
        with self._condition:
            if self.ended:
                return False
            if isinstance(outcome, BaseException):
                self._exception = outcome
            else:
                self._result = outcome
            self._state, self.ended = state, True
            for waiter in self._waiters:
                if state != FINISHED:
                    waiter.add_cancelled(self)
                elif self._exception is None:
                    waiter.add_result(self)
                else:
                    waiter.add_exception(self)
        self.request = self.message = None
        self._on_end(self)
        return True

    def _call_back(self, callback: Callable[[Future[Any]], object]) -> None:
        try:
            callback(self)
        except Exception:
            _log.exception("exception calling callback for %r", self)


class _Sleeper(queue.SimpleQueue[CallFuture]):
    """A waiter for one call, however that ends."""

    add_result = add_exception = add_cancelled = queue.SimpleQueue.put


def settle(outcomes: Iterable[tuple[CallFuture, Outcome]]) -> None:
    """End calls, and only then run their callbacks: one may be slow, or wait for another of the calls."""
    _announce([call for call, outcome in outcomes if call._end(FINISHED, outcome)])


def _announce(ended: list[CallFuture]) -> None:
    awaiters: defaultdict[asyncio.AbstractEventLoop, list[asyncio.Future[None]]] = defaultdict(list)
    for call in ended:
        if call._awaiter is not None:
            awaiters[call._awaiter.get_loop()].append(call._awaiter)
    for loop, group in awaiters.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_wake, group)
    for call in ended:
        while call._callbacks:
            call._call_back(call._callbacks.pop(0))


def _wake(awaiters: list[asyncio.Future[None]]) -> None:
    for awaiter in awaiters:
        if not awaiter.done():
            awaiter.set_result(None)
