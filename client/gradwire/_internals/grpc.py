"""A stream on the layer below gRPC's public ones, which would wake three threads for each message."""

from typing import Any

import grpc
from grpc._cython import cygrpc

_CODES = {code.value[0]: code for code in grpc.StatusCode}
_CONNECTED = grpc.ChannelConnectivity.READY.value[0]


class StreamError(grpc.RpcError):
    def __init__(self, status: Any) -> None:
        self._status = status

    def code(self) -> grpc.StatusCode:
        return _CODES[self._status.code()]

    def details(self) -> Any:
        return self._status.details()

    def trailing_metadata(self) -> Any:
        return self._status.trailing_metadata()


class RawStream:
    """It has one message in flight at a time. Each batch of operations ends with an event that carries its tag."""

    def __init__(self, method: bytes, channel: Any, metadata: Any, deadline: float | None = None) -> None:
        self._status = cygrpc.ReceiveStatusOnClientOperation(0)
        opening = [cygrpc.SendInitialMetadataOperation(metadata, 0), cygrpc.ReceiveInitialMetadataOperation(0)]
        batches = (opening, "open"), ([self._status], "status")
        self._channel = channel._channel
        self._call = self._channel.segregated_call(0, method, None, deadline, None, None, batches)
        self._due = {"open", "status"}
        self._used = self._lost_while_idle = False

    def exchange(self, request: bytes) -> bytes | None:
        # A server that died between two messages did not die under this one, so that is not reported as its failure.
        if self._used and self._channel.check_connectivity_state(False) != _CONNECTED:
            self._lost_while_idle = True
            return None
        self._used = True
        reply = cygrpc.ReceiveMessageOperation(0)
        self._start("exchange", cygrpc.SendMessageOperation(request, 0), reply)
        while "exchange" in self._due:
            self._due.remove(self._call.next_event().tag)
        return reply.message()  # type: ignore[no-any-return]

    def finish(self) -> StreamError | None:
        self._start("close", cygrpc.SendCloseFromClientOperation(0))
        while self._due:
            self._due.remove(self._call.next_event().tag)
        return StreamError(self._status) if self._status.code() and not self._lost_while_idle else None

    def _start(self, tag: str, *operations: Any) -> None:
        if self._call.operate(operations, tag):  # or else the RPC has ended
            self._due.add(tag)
