"""A call in progress: a future with a deadline."""

import contextlib
import logging
import queue
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple, TypeAlias

from gradwire._request import Request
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


class Call(Future[Any]):
    """It counts as pending until it ends, so it can be cancelled even while a server works on it."""

    def __init__(
        self, request: Request, message: bytes, start: float, timeouts: Timeouts, on_end: Callable[["Call"], None]
    ) -> None:
        super().__init__()
        self.plan = request.plan
        self.request: Request | None = request  # these two are dropped at the end: callers keep futures
        self.message: bytes | None = message
        self.deadline = start + timeouts.total
        self.timing: service_pb2.Timing | None = None
        self.profile: service_pb2.Profile | None = None
        # If a caller is waiting for it, and not holding it as a future, it ends with its outcome in this queue.
        self.waiter: queue.SimpleQueue[Outcome] | None = None
        self.suspect: Any = None  # a result that is being followed up, since it is not finite
        self.ended = False  # as `done()`, but it takes no lock
        # What it counts for in a pack. However small it is, a call costs as much to handle as a few kilobytes.
        self.weight = max(self.plan.input_bytes, self.plan.result_bytes, 4096)
        self._timeouts = timeouts
        self._on_end = on_end
        self._value: Any = None
        self._callbacks: list[Callable[[Future[Any]], object]] = []

    @property
    def clock(self) -> Clock:
        return Clock(self.deadline - self._timeouts.total, self._timeouts)

    def result(self, timeout: float | None = None) -> Any:
        # Most results are asked for after they have come, and then need no lock.
        return super().result(timeout) if self._value is None else self._value

    def add_done_callback(self, fn: Callable[[Future[Any]], object]) -> None:
        """They are kept apart from the future's own, so that `settle` can run them last, and with no lock."""
        self._callbacks.append(fn)
        if self.ended or self._value is not None:
            with contextlib.suppress(ValueError):  # the thread that ended the call has taken it
                self._callbacks.remove(fn)
                self._call_back(fn)

    def cancel(self) -> bool:
        if not self.done() and super().cancel():
            # No executor will come by to do this, and `concurrent.futures.wait` needs it done.
            with contextlib.suppress(RuntimeError):
                self.set_running_or_notify_cancel()
            self._release()
            self._run_callbacks()
        return self.cancelled()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            self._call_back(callback)

    def _call_back(self, callback: Callable[[Future[Any]], object]) -> None:
        try:
            callback(self)
        except Exception:
            _log.exception("exception calling callback for %r", self)

    def _release(self) -> None:
        self.ended = True
        self.request = self.message = self.suspect = None
        self._on_end(self)


def settle(outcomes: Iterable[tuple[Call, Outcome]]) -> None:
    """End calls, and only then run their callbacks: one may be slow, or wait for another of the calls."""
    ended = []
    for call, outcome in outcomes:
        try:
            if isinstance(outcome, Exception):
                call.set_exception(outcome)
            else:
                call.set_result(outcome)
                call._value = outcome
        except InvalidStateError:
            pass  # a timeout or a cancellation got there first
        call._release()
        if call.waiter:
            call.waiter.put(outcome)
        ended.append(call)
    for call in ended:
        call._run_callbacks()
