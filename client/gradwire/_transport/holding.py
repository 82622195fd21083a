"""Carries calls that have held arrays or a graph, and sends those only when a server lacks them."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from gradwire._calls.future import CallFuture, Outcome
from gradwire._calls.notices import Notices
from gradwire._calls.request import Request
from gradwire._transport import rpc
from gradwire._transport.keeper import Keeper
from gradwire._transport.link import Link
from gradwire._transport.replica import Replica
from gradwire_graph.wire.calls import reports, write_with_keys
from gradwire_graph.wire.losses import TracedPlan, program_key, write_by_digest, write_loss
from gradwire_proto.errors import GradwireError, InternalError, NotHeldError

_PROGRAMS_REMEMBERED = 4096  # by keys of 32 bytes
# A direct or packed call cannot be cancelled, so it only carries a loss that takes some tens of milliseconds at most.
_MAX_SHORT_WORK = 1 << 30
# Fusion can make a program far quicker than its estimate, so one of more work goes directly if it was quick last time.
_MAX_QUICK_WORK, _QUICK_SECONDS = 1 << 34, 0.03
# A direct call may fail because one replica lacks something. Only the full route sends it, and must visit each in turn.
_FULL_ROUTES_AFTER_FAILURE = 16


class Holding:
    def __init__(self, link: Link, keeper: Keeper, notices: Notices) -> None:
        self._link, self._keeper, self._notices = link, keeper, notices
        # The programs whose graphs have been sent, and how long the last call of each took.
        self._seconds_by_program: dict[bytes, float] = {}
        self._full_routes = 0  # how many more losses must not try a direct call

    def short_message(self, request: Request, replica: Replica) -> bytes | None:
        """The call of a short program, if the replica should have its graph and held arrays."""
        plan = request.plan
        if plan.work > _MAX_SHORT_WORK or not isinstance(plan, TracedPlan):
            return None
        keys, other_bytes = _keys_of(request)
        if not self._has_all(replica, plan, keys) or rpc.is_large(self._link, other_bytes, plan.result_bytes):
            return None
        return _reports(request) + write_by_digest(plan, request.arrays, keys)

    def _has_all(self, replica: Replica, plan: TracedPlan, keys: Mapping[str, bytes]) -> bool:
        return program_key(plan) in self._seconds_by_program and replica.has.issuperset(keys.values())

    def send_packed(self, link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
        """For calls that have a `short_message`. One that a server lacks something for takes the full route."""
        requests = [call.request for call in calls]
        self._keeper.claim(replica, [held for request in requests if request for held in request.held.values()])
        outcomes = rpc.send_packed(link, replica, calls, timeout)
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

    def try_direct(self, replica: Replica, request: Request, timeout: float) -> Any:
        """The result of a short program, if the replica has all that it needs and answers at once."""
        plan, buffer, start = request.plan, None, time.monotonic()
        assert isinstance(plan, TracedPlan)
        assert request.finish is not None
        if self._full_routes > 0:
            self._full_routes -= 1
            return None
        was_quick = self._seconds_by_program.get(program_key(plan), 0) <= _QUICK_SECONDS
        if plan.work > (_MAX_QUICK_WORK if was_quick else _MAX_SHORT_WORK):
            return None
        keys, other_bytes = _keys_of(request)
        if not self._has_all(replica, plan, keys):
            return None
        if rpc.is_large(self._link, other_bytes, plan.result_bytes):
            others = {name: array for name, array in request.arrays.items() if name not in keys}
            if not (buffer := self._link.buffer_for(replica, others, plan)):
                return None
        self._keeper.claim(replica, request.held.values())
        message = _reports(request) + write_by_digest(plan, None if buffer else request.arrays, keys)
        if (answer := rpc.try_direct(self._link, replica, request, message, timeout, buffer)) is None:
            self._full_routes = _FULL_ROUTES_AFTER_FAILURE
            return None
        self._note_sent(plan, start)
        results, notice = answer
        if notice:
            self._notices.warn(notice, request.places)
        return request.finish(results)

    def send(self, link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
        (call,) = calls
        return [self._supply(replica, call)]

    def _supply(self, replica: Replica, call: CallFuture, miss: NotHeldError | None = None) -> Outcome:
        """Makes the call, again and again with whatever the server lacks. `miss` is the answer to an attempt so far."""
        if (request := call.request) is None:
            raise rpc.AlreadyEndedError
        plan, keys = request.plan, {held._key for held in request.held.values()}
        self._keeper.claim(replica, request.held.values())
        missing = keys - replica.has
        with_graph, missed = isinstance(plan, TracedPlan) and program_key(plan) not in self._seconds_by_program, False
        while True:
            if miss is not None:
                if isinstance(plan, TracedPlan) and plan.digest in miss.keys and not missed:
                    with_graph = missed = True
                elif lacking := keys.intersection(miss.keys) - missing:
                    missing |= lacking
                else:
                    return InternalError(f"{plan.op}: the server lacks an array or a graph that it was sent")
            # Behind one address, streams take their own turns among the replicas, so each gets what it lacks.
            stream = bool(missing) or missed
            start = time.monotonic()
            outcome = self._attempt(replica, call, request, missing, with_graph=with_graph, stream=stream)
            if not isinstance(outcome, NotHeldError):
                if isinstance(plan, TracedPlan):
                    self._note_sent(plan, start)
                if not isinstance(outcome, Exception):
                    replica.has.update(keys)
                return _finished(request, outcome)
            miss = outcome

    def _note_sent(self, plan: TracedPlan, start: float) -> None:
        if len(self._seconds_by_program) >= _PROGRAMS_REMEMBERED:
            self._seconds_by_program.clear()  # forgetting one only costs sending its graph once more
        self._seconds_by_program[program_key(plan)] = time.monotonic() - start

    def _attempt(
        self,
        replica: Replica,
        call: CallFuture,
        request: Request,
        missing: set[bytes],
        *,
        with_graph: bool,
        stream: bool,
    ) -> Outcome:
        plan, keys = request.plan, {name: held._key for name, held in request.held.items()}
        arrays = {name: a for name, a in request.arrays.items() if name not in keys or keys[name] in missing}
        chunked = stream or rpc.is_large(self._link, sum([each.nbytes for each in arrays.values()]), plan.result_bytes)
        if isinstance(plan, TracedPlan):
            call.message = _reports(request) + write_loss(plan, arrays, keys, chunked=chunked, with_graph=with_graph)
        else:
            call.message = _reports(request) + write_with_keys(plan, arrays, keys, chunked=chunked)
        if stream:
            return rpc.stream(self._link, replica, call, arrays, keys)
        if chunked:
            return rpc.share_or_stream(self._link, replica, call, arrays)
        return rpc.send_alone(self._link, replica, [call], rpc.time_left(call))[0]


def _reports(request: Request) -> bytes:
    return reports(timed=True, profiled=request.profiled) if request.timed else b""


def _keys_of(request: Request) -> tuple[dict[str, bytes], int]:
    """The keys of its held inputs, and the bytes of the others."""
    keys, other_bytes = {}, request.plan.input_bytes
    for name, held in request.held.items():
        keys[name] = held._key
        other_bytes -= held._nbytes
    return keys, other_bytes


def _finished(request: Request, outcome: Outcome) -> Outcome:
    if not isinstance(outcome, Exception):
        if request.finish is None:
            return outcome
        return request.finish(outcome if type(outcome) is tuple else (outcome,))
    if isinstance(outcome, GradwireError) and 0 < outcome._step <= len(request.places):
        return outcome._reworded(f"{outcome}\n  {request.places[outcome._step - 1]}")
    return outcome
