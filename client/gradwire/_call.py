"""A call in progress: a future with a deadline."""

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import NamedTuple

from gradwire._request import Request
from gradwire_proto.dtypes import Array
from gradwire_proto.v1 import service_pb2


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


class Call(Future[Array]):
    """It counts as pending until it ends, so it can be cancelled even while a server works on it."""

    def __init__(
        self, request: Request, message: service_pb2.Call, timeouts: Timeouts, on_end: Callable[["Call"], None]
    ) -> None:
        super().__init__()
        self.plan = request.plan
        self.request: Request | None = request  # these two are dropped at the end: callers keep futures
        self.message: service_pb2.Call | None = message
        self.clock = Clock.starting(timeouts)
        self._on_end = on_end

    def end(self, outcome: Array | Exception) -> None:
        """Settle the call, unless a timeout or a cancellation got there first."""
        with contextlib.suppress(InvalidStateError):
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)
        self._release()

    def cancel(self) -> bool:
        if not self.done() and super().cancel():
            # No executor will come by to do this, and `concurrent.futures.wait` needs it done.
            with contextlib.suppress(RuntimeError):
                self.set_running_or_notify_cancel()
            self._release()
        return self.cancelled()

    def _release(self) -> None:
        self.request = self.message = None
        self._on_end(self)
