"""A lasting RPC for short blocking calls, one after another. It costs both sides far less than an RPC for each.

The caller only puts to one queue and takes from another. So it is never inside gRPC, where a Ctrl-C could leave
a lock held.
"""

import _thread
import queue
import time
from collections.abc import Iterator
from typing import Any

import grpc

# A stream stays with one server, so a new one is opened this often, for a proxy or a DNS name to spread the calls.
_LIFE_SECONDS = 1.0


class Stream:
    def __init__(self, method: Any, metadata: Any, in_flight: set[Any]) -> None:
        self.expires = time.monotonic() + _LIFE_SECONDS
        self.answered = False
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[bytes | grpc.RpcError | None] = queue.SimpleQueue()
        # The deserialiser is the first to see a reply, and handing it over from there saves waking another thread.
        self._method, self._metadata, self._in_flight = method(self._hand_over), metadata, in_flight
        _thread.start_new_thread(self._run, ())  # unlike Thread.start, this cannot be interrupted halfway

    def exchange(self, request: bytes, timeout: float) -> bytes | grpc.RpcError | None:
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

    def _hand_over(self, reply: bytes) -> bool:
        self.answered = True
        self._replies.put(reply)
        return True

    def _run(self) -> None:
        ending = None
        try:
            self._in_flight.add(self)
            for _ in self._method(self._outgoing(), metadata=self._metadata):
                pass
        except grpc.RpcError as error:
            ending = error
        except ValueError:  # the channel has been closed
            pass
        finally:
            self.end()
            self._replies.put(ending)
            self._in_flight.discard(self)

    def _outgoing(self) -> Iterator[bytes]:
        try:
            yield from iter(lambda: self._requests.get(timeout=_LIFE_SECONDS + 0.1), None)
        except queue.Empty:
            return
