"""Carries calls that have held arrays or a graph, and sends those only when a server lacks them."""

import _thread
import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import grpc

from gradwire._call import Call, Outcome
from gradwire._request import Request
from gradwire._transport import rpc
from gradwire._transport.link import Link, Replica
from gradwire._transport.threads import out_of_reach
from gradwire_graph.plans import Plan
from gradwire_graph.wire.calls import write_with_keys
from gradwire_graph.wire.losses import TracedPlan, program_key, write_loss
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError, InternalError, NotHeldError, UnsupportedError
from gradwire_proto.v1 import service_pb2

_RELEASE_SECONDS = 1.0
_PROGRAMS_REMEMBERED = 4096  # by keys of 32 bytes
# A direct or packed call cannot be cancelled, so it only carries a loss that takes some tens of milliseconds at most.
_MAX_SHORT_WORK = 1 << 30
# A direct call may fail because one replica lacks something. Only the full route sends it, and must visit each in turn.
_FULL_ROUTES_AFTER_FAILURE = 16
# How a server from before graphs refuses the field that carries one.
_NO_GRAPHS = re.compile(r"its message has an unknown field, number [67]:")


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
        self._programs_sent: set[bytes] = set()
        self._full_routes = 0  # how many more losses must not try a direct call

    def short_message(self, request: Request) -> bytes | None:
        """The call of a short program, if the servers should have its graph and held arrays."""
        plan = request.plan
        if (
            not isinstance(plan, TracedPlan)
            or plan.work > _MAX_SHORT_WORK
            or program_key(plan) not in self._programs_sent
        ):
            return None
        keys, arrays = {name: held._key for name, held in request.held.items() if held._sent}, request.arrays
        if len(keys) < len(request.held):
            return None
        if keys:
            arrays = {name: array for name, array in arrays.items() if name not in keys}
        return None if _is_large(plan, arrays) else write_loss(plan, arrays, keys, chunked=False, with_graph=False)

    def send_packed(self, link: Link, replica: Replica, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        """For calls that have a `short_message`. One that a server lacks something for takes the full route."""
        requests, outcomes = [call.request for call in calls], rpc.send_packed(link, replica, calls, timeout)
        supplied: set[bytes] = set()
        for index, (call, request, outcome) in enumerate(zip(calls, requests, outcomes, strict=True)):
            if isinstance(outcome, NotHeldError):
                message, miss = call.message, None if supplied.issuperset(outcome.keys) else outcome
                supplied.update(outcome.keys)
                try:
                    outcomes[index] = self._supply(replica, call, miss)
                finally:
                    call.message = None if call.ended else message  # for the pack's next attempt, if this one fails
            elif request is not None:
                outcomes[index] = _finished(request, outcome)
        return outcomes

    def try_direct(self, request: Request, timeout: float) -> Any:
        """The result of a call that has a `short_message`, if a server gives it at once."""
        assert request.finish is not None
        if self._full_routes > 0:
            self._full_routes -= 1
            return None
        if (message := self.short_message(request)) is None:
            return None
        if (results := rpc.try_direct(self._link, request, message, timeout)) is None:
            self._full_routes = _FULL_ROUTES_AFTER_FAILURE
            return None
        return request.finish(results)

    def send(self, link: Link, replica: Replica, calls: Sequence[Call], timeout: float) -> list[Outcome]:
        (call,) = calls
        return [self._supply(replica, call)]

    def _supply(self, replica: Replica, call: Call, miss: NotHeldError | None = None) -> Outcome:
        """Makes the call, again and again with whatever the server lacks. `miss` is the answer to an attempt so far."""
        if (request := call.request) is None:
            raise rpc.AlreadyEndedError
        plan, keys = request.plan, {held._key for held in request.held.values()}
        missing = {held._key for held in request.held.values() if not held._sent}
        counts = {key: self._uploads.get(key, _Uploads()).count for key in keys}
        with_graph, missed = isinstance(plan, TracedPlan) and program_key(plan) not in self._programs_sent, False
        while True:
            if miss is not None:
                if isinstance(plan, TracedPlan) and plan.digest in miss.keys and not missed:
                    with_graph = missed = True
                elif lacking := keys.intersection(miss.keys) - missing:
                    missing |= lacking
                else:
                    return InternalError(f"{plan.op}: the server lacks an array or a graph that it was sent")
            with contextlib.ExitStack() as turns:
                missing = {key for key in sorted(missing) if self._ours_to_send(key, counts, call, turns)}
                # Behind one address, streams take their own turns among the replicas, so each gets what it lacks.
                stream = bool(missing) or missed
                outcome = self._attempt(
                    replica, call, request, missing, turns.close, with_graph=with_graph, stream=stream
                )
            if not isinstance(outcome, NotHeldError):
                if isinstance(plan, TracedPlan) and with_graph:
                    self._note_sent(plan)
                return _finished(request, outcome)
            miss = outcome

    def _note_sent(self, plan: TracedPlan) -> None:
        if len(self._programs_sent) >= _PROGRAMS_REMEMBERED:
            self._programs_sent.clear()  # forgetting one only costs sending its graph once more
        self._programs_sent.add(program_key(plan))

    def _ours_to_send(self, key: bytes, counts: dict[bytes, int], call: Call, turns: contextlib.ExitStack) -> bool:
        """Calls in flight together all find an array missing. One sends it, and the others try once more without."""
        uploads = self._uploads.setdefault(key, _Uploads())
        if not uploads.turn.acquire(timeout=rpc.time_left(call)):
            raise rpc.AlreadyEndedError
        if counts.pop(key, uploads.count) != uploads.count:
            uploads.turn.release()
            return False
        turns.callback(uploads.turn.release)
        return True

    def release_all(self) -> None:
        self._tell_servers(list(self._uploads))

    def _attempt(
        self,
        replica: Replica,
        call: Call,
        request: Request,
        missing: set[bytes],
        end_turns: Callable[[], None],
        *,
        with_graph: bool,
        stream: bool,
    ) -> Outcome:
        plan, keys = request.plan, {name: held._key for name, held in request.held.items()}
        arrays = {name: a for name, a in request.arrays.items() if name not in keys or keys[name] in missing}
        chunked = stream or _is_large(plan, arrays)
        if isinstance(plan, TracedPlan):
            call.message = write_loss(plan, arrays, keys, chunked=chunked, with_graph=with_graph)
        else:
            call.message = write_with_keys(plan, arrays, keys, chunked=chunked)
        uploading = [held for held in request.held.values() if held._key in missing]
        for held in uploading:
            held._releases.add(self._release)

        def stored() -> None:
            """Other calls that need these arrays may now go ahead, however long this one takes."""
            while uploading:
                (held := uploading.pop())._sent = True
                self._uploads.get(held._key, _Uploads()).count += 1
            end_turns()

        if chunked:
            outcome = rpc.stream(self._link, replica, call, list(arrays.values()), stored)
        else:
            (outcome,) = rpc.send_alone(self._link, replica, [call], rpc.time_left(call))
        if not isinstance(outcome, NotHeldError):
            stored()
        return outcome

    def _release(self, key: bytes, may_block: bool) -> None:
        if os.getpid() != self._pid:  # a forked child's copy has been collected, and the parent's has not
            return
        if may_block:
            out_of_reach(functools.partial(self._tell_servers, [key]))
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


def _is_large(plan: Plan, arrays: Mapping[str, Array]) -> bool:
    return max(sum([array.nbytes for array in arrays.values()]), plan.result_bytes) > rpc.MAX_INLINE_BYTES


def _finished(request: Request, outcome: Outcome) -> Outcome:
    if request.finish and isinstance(outcome, UnsupportedError) and _NO_GRAPHS.search(str(outcome)):
        return UnsupportedError(f"{request.plan.op}: the server is too old for this client's losses; upgrade it")
    if isinstance(outcome, GradwireError) and 0 < outcome._step <= len(request.places):
        located = type(outcome)(f"{outcome}\n  {request.places[outcome._step - 1]}")
        located._step = outcome._step
        return located
    if isinstance(outcome, Exception) or request.finish is None:
        return outcome
    return request.finish(outcome if isinstance(outcome, tuple) else (outcome,))
