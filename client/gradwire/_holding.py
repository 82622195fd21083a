"""Carries calls that have held arrays or a program, and sends an array's contents only when a server lacks them."""

import _thread
import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import grpc

from gradwire import _rpc
from gradwire._call import Call, Outcome
from gradwire._link import Link, Replica
from gradwire._request import Request
from gradwire_graph.wire.calls import write_with_keys
from gradwire_proto.errors import GradwireError, InternalError, NotHeldError
from gradwire_proto.v1 import service_pb2

_RELEASE_SECONDS = 1.0


@dataclass
class _Uploads:
    """Of one array."""

    count: int = 0
    turn: threading.Lock = field(default_factory=threading.Lock)


class Holding:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._pid = os.getpid()
        self._uploads: dict[bytes, _Uploads] = {}

    def send(self, link: Link, replica: Replica, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        (call,) = calls
        if (request := call.request) is None:
            raise _rpc.AlreadyEndedError
        keys = {held._key for held in request.held.values()}
        missing = {held._key for held in request.held.values() if not held._sent}
        counts = {key: self._uploads.get(key, _Uploads()).count for key in keys}
        while True:
            with contextlib.ExitStack() as turns:
                missing = {key for key in sorted(missing) if self._ours_to_send(key, counts, call, turns)}
                outcome = self._attempt(replica, call, request, missing)
            if not isinstance(outcome, NotHeldError):
                return [_finished(request, outcome)]
            if not (lacking := keys.intersection(outcome.keys) - missing):
                return [InternalError(f"{request.plan.op}: the server lacks an array that it was sent")]
            missing |= lacking

    def _ours_to_send(self, key: bytes, counts: dict[bytes, int], call: Call, turns: contextlib.ExitStack) -> bool:
        """Calls in flight together all find an array missing. One sends it, and the others try once more without."""
        uploads = self._uploads.setdefault(key, _Uploads())
        if not uploads.turn.acquire(timeout=_rpc.time_left(call)):
            raise _rpc.AlreadyEndedError
        if counts.pop(key, uploads.count) != uploads.count:
            uploads.turn.release()
            return False
        turns.callback(uploads.turn.release)
        return True

    def release_all(self) -> None:
        self._tell_servers(list(self._uploads))

    def _attempt(self, replica: Replica, call: Call, request: Request, missing: set[bytes]) -> Outcome:
        keys = {name: held._key for name, held in request.held.items()}
        arrays = {name: a for name, a in request.arrays.items() if name not in keys or keys[name] in missing}
        # Behind one address, streams take their own turns among the replicas, so each comes to get the contents.
        sizes = sum(array.nbytes for array in arrays.values()), request.plan.result_bytes
        chunked = bool(missing) or max(sizes) > _rpc.MAX_INLINE_BYTES
        call.message = write_with_keys(request.plan, arrays, keys, chunked=chunked)
        for held in request.held.values():
            if held._key in missing:
                held._releases.add(self._release)
        if chunked:
            outcome = _rpc.stream(self._link, replica, call, list(arrays.values()))
        else:
            (outcome,) = _rpc.send_alone(self._link, replica, [call], _rpc.time_left(call))
        for held in request.held.values():
            if held._key in missing and not isinstance(outcome, NotHeldError):
                held._sent = True
                self._uploads.get(held._key, _Uploads()).count += 1
        return outcome

    def _release(self, key: bytes, may_block: bool) -> None:
        if os.getpid() != self._pid:  # a forked child's copy has been collected, and the parent's has not
            return
        if may_block:
            self._tell_servers([key])
        else:
            # The collector may have stopped this thread anywhere, even inside a lock of gRPC's or of `threading`.
            with contextlib.suppress(RuntimeError):  # the interpreter is ending
                _thread.start_new_thread(self._tell_servers, ([key],))

    def _tell_servers(self, keys: list[bytes]) -> None:
        """Best effort: a server that does not hear of it drops the arrays in time."""
        if not (keys := [key for key in keys if self._uploads.pop(key, None)]):
            return
        message = service_pb2.ReleaseRequest(cache_keys=keys).SerializeToString()
        for replica in self._link.replicas_up():
            with contextlib.suppress(grpc.RpcError, ValueError):  # ValueError: the channel is closed
                replica.release(message, timeout=_RELEASE_SECONDS, metadata=self._link.metadata)


def _finished(request: Request, outcome: Outcome) -> Outcome:
    if isinstance(outcome, GradwireError) and 0 < outcome._step <= len(request.places):
        return type(outcome)(f"{outcome}\n  {request.places[outcome._step - 1]}")
    if isinstance(outcome, Exception) or request.finish is None:
        return outcome
    return request.finish(outcome if isinstance(outcome, tuple) else (outcome,))
