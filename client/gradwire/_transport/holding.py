"""Carries calls that have held arrays or a graph, and sends those only when a server lacks them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from gradwire._call import Call, Outcome
from gradwire._request import Request
from gradwire._transport import rpc
from gradwire._transport.keeper import Keeper
from gradwire._transport.link import Link
from gradwire._transport.replica import Replica
from gradwire_graph.plans import Plan
from gradwire_graph.wire.calls import write_with_keys
from gradwire_graph.wire.losses import TracedPlan, program_key, write_loss
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError, InternalError, NotHeldError, UnsupportedError
from gradwire_proto.v1 import service_pb2

_PROGRAMS_REMEMBERED = 4096  # by keys of 32 bytes
# A direct or packed call cannot be cancelled, so it only carries a loss that takes some tens of milliseconds at most.
_MAX_SHORT_WORK = 1 << 30
# A direct call may fail because one replica lacks something. Only the full route sends it, and must visit each in turn.
_FULL_ROUTES_AFTER_FAILURE = 16
# How a server from before graphs refuses the field that carries one.
_NO_GRAPHS = re.compile(r"its message has an unknown field, number [67]:")


class Holding:
    def __init__(self, link: Link, keeper: Keeper) -> None:
        self._link, self._keeper = link, keeper
        self._programs_sent: set[bytes] = set()
        self._full_routes = 0  # how many more losses must not try a direct call

    def short_message(self, request: Request, replica: Replica) -> bytes | None:
        """The call of a short program, if the replica should have its graph and held arrays."""
        plan = request.plan
        if (
            not isinstance(plan, TracedPlan)
            or plan.work > _MAX_SHORT_WORK
            or program_key(plan) not in self._programs_sent
        ):
            return None
        keys, arrays = {name: held._key for name, held in request.held.items()}, request.arrays
        if keys:
            if not replica.has.issuperset(keys.values()):
                return None
            arrays = {name: array for name, array in arrays.items() if name not in keys}
        if _is_large(plan, arrays):
            return None
        return _reports(request) + write_loss(plan, arrays, keys, chunked=False, with_graph=False)

    def send_packed(self, link: Link, replica: Replica, calls: Sequence[Call], timeout: float) -> list[Outcome]:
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
        """The result of a call that has a `short_message`, if the replica gives it at once."""
        assert request.finish is not None
        if self._full_routes > 0:
            self._full_routes -= 1
            return None
        if (message := self.short_message(request, replica)) is None:
            return None
        self._keeper.claim(replica, request.held.values())
        if (results := rpc.try_direct(self._link, replica, request, message, timeout)) is None:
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
        self._keeper.claim(replica, request.held.values())
        missing = keys - replica.has
        with_graph, missed = isinstance(plan, TracedPlan) and program_key(plan) not in self._programs_sent, False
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
            outcome = self._attempt(replica, call, request, missing, with_graph=with_graph, stream=stream)
            if not isinstance(outcome, NotHeldError):
                if isinstance(plan, TracedPlan) and with_graph:
                    self._note_sent(plan)
                if not isinstance(outcome, Exception):
                    replica.has.update(keys)
                return _finished(request, outcome)
            miss = outcome

    def _note_sent(self, plan: TracedPlan) -> None:
        if len(self._programs_sent) >= _PROGRAMS_REMEMBERED:
            self._programs_sent.clear()  # forgetting one only costs sending its graph once more
        self._programs_sent.add(program_key(plan))

    def _attempt(
        self, replica: Replica, call: Call, request: Request, missing: set[bytes], *, with_graph: bool, stream: bool
    ) -> Outcome:
        plan, keys = request.plan, {name: held._key for name, held in request.held.items()}
        arrays = {name: a for name, a in request.arrays.items() if name not in keys or keys[name] in missing}
        chunked = stream or _is_large(plan, arrays)
        if isinstance(plan, TracedPlan):
            call.message = _reports(request) + write_loss(plan, arrays, keys, chunked=chunked, with_graph=with_graph)
        else:
            call.message = _reports(request) + write_with_keys(plan, arrays, keys, chunked=chunked)
        if chunked:
            return rpc.stream(self._link, replica, call, arrays, keys)
        return rpc.send_alone(self._link, replica, [call], rpc.time_left(call))[0]


def _reports(request: Request) -> bytes:
    """The fields of a Call that ask for them."""
    if not request.timed:
        return b""
    return service_pb2.Call(report_timing=True, report_profile=request.profiled).SerializeToString()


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
