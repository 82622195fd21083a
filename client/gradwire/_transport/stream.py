"""A lasting RPC for short blocking calls, one after another. It costs both sides far less than an RPC for each.

The caller only puts to one queue and takes from another. So it is never inside gRPC, where a Ctrl-C could leave a lock
held. The stream's one thread uses the layer below gRPC's public streams, which would wake three for each message. If
that layer ever changes, the stream ends unanswered, and its calls take the usual route.
"""

import _thread
import contextlib
import queue
import time
from typing import Any

import grpc
from grpc._cython import cygrpc

_METHOD = b"/gradwire.v1.GradientService/ComputeStream"
# A stream stays with one server, so a new one is opened this often, for a proxy or a DNS name to spread the calls.
_LIFE_SECONDS = 1.0
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Status:
    """How a stream failed, as `grpc.RpcError` gives it."""

    def __init__(self, received: Any) -> None:
        self.code = lambda: _CODES[received.code()]
        self.details, self.trailing_metadata = received.details, received.trailing_metadata


class Stream:
    def __init__(self, channel: Any, metadata: Any, in_flight: set[Any]) -> None:
        self.expires = time.monotonic() + _LIFE_SECONDS
        self.answered = False
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes | Status | None] = queue.SimpleQueue()
        # Unlike Thread.start, this cannot be interrupted halfway.
        _thread.start_new_thread(self._run, (channel, metadata, in_flight))

    def exchange(self, request: bytes, timeout: float) -> bytes | Status | None:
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
            rpc = _Rpc(channel, metadata)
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


class _Rpc:
    """Each batch of operations ends with one event, which carries the batch's tag."""

    def __init__(self, channel: Any, metadata: Any) -> None:
        self._status = cygrpc.ReceiveStatusOnClientOperation(0)
        opening = [cygrpc.SendInitialMetadataOperation(metadata, 0), cygrpc.ReceiveInitialMetadataOperation(0)]
        batches = (opening, "open"), ([self._status], "status")
        self._call = channel._channel.segregated_call(0, _METHOD, None, None, None, None, batches)
        self._due = {"open", "status"}

    def exchange(self, request: bytes) -> bytes | None:
        reply = cygrpc.ReceiveMessageOperation(0)
        self._start("exchange", cygrpc.SendMessageOperation(request, 0), reply)
        while "exchange" in self._due:
            self._due.remove(self._call.next_event().tag)
        return reply.message()  # type: ignore[no-any-return]

    def finish(self) -> Status | None:
        self._start("close", cygrpc.SendCloseFromClientOperation(0))
        while self._due:
            self._due.remove(self._call.next_event().tag)
        return Status(self._status) if self._status.code() else None

    def _start(self, tag: str, *operations: Any) -> None:
        if self._call.operate(operations, tag):  # or else the RPC has ended
            self._due.add(tag)
