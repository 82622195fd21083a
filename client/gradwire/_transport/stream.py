"""Lasting RPCs, for one message after another. They cost both sides far less than an RPC for each.

They rest on gRPC's private API. If that ever changes, a stream ends unanswered, and its calls take the usual route.
"""

import _thread
import contextlib
import functools
import queue
import threading
import time
from typing import Any

from gradwire._internals.grpc import RawStream, StreamError

_METHOD = b"/gradwire.v1.GradientService/ComputeStream"
# A stream stays with one server, so a new one is opened this often, for a proxy or a DNS name to spread the calls.
_LIFE_SECONDS = 1.0


class Stream:
    """For blocking calls. The caller only uses queues, so it is never inside gRPC, where a Ctrl-C could do harm."""

    def __init__(self, channel: Any, metadata: Any, in_flight: set[Any]) -> None:
        self.expires = time.monotonic() + _LIFE_SECONDS
        self.answered = False
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes | StreamError | None] = queue.SimpleQueue()
        # Unlike Thread.start, this cannot be interrupted halfway.
        _thread.start_new_thread(self._run, (channel, metadata, in_flight))

    def exchange(self, request: bytes, timeout: float) -> bytes | StreamError | None:
        """The reply, or else why there is none. That is None if the stream has ended, or the time has run out."""
        self._requests.put(request)
        try:
            return self._replies.get(timeout=timeout)
        except queue.Empty:
            return None

    def end(self) -> None:
        """Once the call in progress, if any, has been answered."""
        self.expires = 0
        self._requests.put(None)

    def _run(self, channel: Any, metadata: Any, in_flight: set[Any]) -> None:
        in_flight.add(self)
        status = None
        with contextlib.suppress(Exception):  # as when the channel has been closed
            rpc = RawStream(_METHOD, channel, metadata)
            try:
                while (request := self._next_request()) and (reply := rpc.exchange(request)) is not None:
                    self.answered = True
                    self._replies.put(reply)
            finally:
                status = rpc.finish()
        self.expires = 0
        self._replies.put(status)
        in_flight.discard(self)

    def _next_request(self) -> bytes | None:
        try:
            return self._requests.get(timeout=_LIFE_SECONDS + 0.1)
        except queue.Empty:
            return None


class PackStream:
    """For packs. No Ctrl-C reaches their senders, so those use the RPC themselves, and its thread only ends it."""

    def __init__(self, channel: Any, metadata: Any, in_flight: set[Any], timeout: float) -> None:
        self.answered = False
        self._expires = time.monotonic() + _LIFE_SECONDS
        self._deadline = self._expires + timeout
        self._open = functools.partial(RawStream, _METHOD, channel, metadata, time.time() + _LIFE_SECONDS + timeout)
        self._rpc: RawStream | None = None
        self._in_use = threading.Lock()
        self._ends = queue.SimpleQueue[None]()
        in_flight.add(self)
        _thread.start_new_thread(self._end_in_time, (in_flight,))

    def suits(self, timeout: float) -> bool:
        """Its deadline must leave a pack all its time, and not keep the sender for much longer."""
        now = time.monotonic()
        return now < self._expires and 0 <= self._deadline - (now + timeout) <= 2 * _LIFE_SECONDS

    def exchange(self, request: bytes) -> bytes | StreamError | None:
        """The reply, or else why there is none. That is None if the stream has simply ended."""
        with self._in_use, contextlib.suppress(Exception):  # as when the channel has been closed
            if self._expires:
                self._rpc = self._rpc or self._open()
                if (reply := self._rpc.exchange(request)) is None:
                    return self._finish()
                self.answered = True
                return reply
        return None

    def end(self) -> None:
        """Once the pack in progress, if any, has been answered."""
        self._ends.put(None)

    def _end_in_time(self, in_flight: set[Any]) -> None:
        with contextlib.suppress(queue.Empty):
            self._ends.get(timeout=_LIFE_SECONDS + 0.1)
        with self._in_use, contextlib.suppress(Exception):
            self._finish()
        in_flight.discard(self)

    def _finish(self) -> StreamError | None:
        rpc, self._rpc, self._expires = self._rpc, None, 0
        return rpc.finish() if rpc else None
