"""Carries calls that have held arrays or a graph, and sends those only when a server lacks them."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gradwire._calls.future import CallFuture, Outcome
from gradwire._calls.notices import Notices
from gradwire._calls.request import Request
from gradwire._transport import rpc
from gradwire._transport.keeper import Keeper
from gradwire._transport.link import Link
from gradwire._transport.replica import MAX_STRAYS, Replica
from gradwire_proto.errors import InternalError, NotHeldError

_GRAPHS_REMEMBERED = 4096  # by keys of 32 bytes
# A direct or packed call cannot be cancelled, so it may take some tens of milliseconds at most.
_MAX_SHORT_WORK = 1 << 30
# A call may be far quicker than its estimate, so one of more work goes directly too if it was quick last time.
_MAX_QUICK_WORK, _QUICK_SECONDS = 1 << 34, 0.03
# A direct call may fail because one replica lacks something. Only the full route sends it, and must visit each in turn.
_FULL_ROUTES_AFTER_FAILURE = 16


class Holding:
    def __init__(self, link: Link, keeper: Keeper, notices: Notices) -> None:
        self._link, self._keeper, self._notices = link, keeper, notices
        # The graphs that have been sent, and how long the last call of each took.
        self._seconds_by_graph: dict[bytes, float] = {}
        self._full_routes = 0  # how many more calls must not try to go directly

    def short_message(self, request: Request, replica: Replica) -> bytes | None:
        """The message of a short call, if the replica should have its graph and held arrays."""
        plan = request.plan
        if plan.work > _MAX_SHORT_WORK or request.graph_key not in self._seconds_by_graph:
            return None
        if not replica.has.issuperset(request.held_keys.values()):
            return None
        if rpc.is_large(self._link, request.unheld_bytes, plan.result_bytes):
            return None
        return request.write_by_keys(inline=True)

    def send_packed(self, link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
        """For calls that have a `short_message`. One that a server lacks something for takes the full route."""
        requests = [call.request for call in calls]
        held = {id(each): each for request in requests if request for each in request.held.values()}
        self._keeper.claim(replica, held.values())
        outcomes = rpc.send_packed(link, replica, calls, timeout)
        supplied: set[bytes] = set()
        for index, (call, request, outcome) in enumerate(zip(calls, requests, outcomes, strict=True)):
            if isinstance(outcome, NotHeldError):
                message, miss = call.message, None if supplied.issuperset(outcome.keys) else outcome
                supplied.update(outcome.keys)
                try:
                    outcomes[index] = self._finished(replica, call, miss)
                finally:
                    call.message = None if call.ended else message  # for the pack's next attempt, if this one fails
            elif request is not None:
                outcomes[index] = request.finished(outcome)
        return outcomes

    def try_direct(self, replica: Replica, request: Request, timeout: float) -> Any:
        """The result of a short call, if the replica has all that it needs and answers at once."""
        if self._full_routes > 0:
            self._full_routes -= 1
            return None
        plan, buffer, start = request.plan, None, time.monotonic()
        last_seconds = self._seconds_by_graph.get(request.graph_key)
        if last_seconds is None or not replica.has.issuperset(request.held_keys.values()):
            return None
        if plan.work > (_MAX_QUICK_WORK if last_seconds <= _QUICK_SECONDS else _MAX_SHORT_WORK):
            return None
        if rpc.is_large(self._link, request.unheld_bytes, plan.result_bytes):
            unheld = {name: array for name, array in request.arrays.items() if name not in request.held}
            if not (buffer := self._link.buffer_for(replica, unheld, plan)):
                return None
        self._keeper.claim(replica, request.held.values())
        message = request.write_by_keys(inline=buffer is None)
        if (answer := rpc.try_direct(self._link, replica, request, message, timeout, buffer)) is None:
            self._full_routes = _FULL_ROUTES_AFTER_FAILURE
            return None
        self._seconds_by_graph[request.graph_key] = time.monotonic() - start
        results, notice = answer
        if notice:
            self._notices.warn(notice, request.places)
        assert request.finish is not None
        return request.finish(results)

    def send(self, link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
        (call,) = calls
        return [self._finished(replica, call)]

    def _finished(self, replica: Replica, call: CallFuture, miss: NotHeldError | None = None) -> Outcome:
        if (request := call.request) is None:
            raise rpc.AlreadyEndedError
        outcome = self.supply(replica, call, request, miss)
        return lacks_what_it_was_sent(request) if isinstance(outcome, NotHeldError) else request.finished(outcome)

    def supply(self, replica: Replica, call: CallFuture, request: Request, miss: NotHeldError | None = None) -> Outcome:
        """Makes the call, again and again with the arrays and the graph that the server lacks.

        `miss` is the answer to an attempt so far. The outcome is a NotHeldError if the server lacks something else.
        """
        keys = set(request.held_keys.values())
        self._keeper.claim(replica, request.held.values())
        is_new = request.graph_key not in self._seconds_by_graph
        missing, lacked_graph, strays = keys - replica.has, False, Counter[bytes]()
        while True:
            if miss is not None:
                if miss.server_id:
                    strays[miss.server_id] += 1
                    if strays[miss.server_id] >= MAX_STRAYS:
                        return miss
                elif request.is_graph_in(miss) and not lacked_graph:
                    lacked_graph = True
                elif lacking := keys.intersection(miss.keys) - missing:
                    missing |= lacking
                else:
                    return miss
            # Behind one address, streams take their own turns among the replicas, so each gets what it lacks.
            # A stream also sends nothing before its grant, so little is wasted on the wrong replica.
            may_stray = bool(strays) or (request.state is not None and replica.results.has_others)
            stream = bool(missing) or lacked_graph or may_stray
            start = time.monotonic()
            outcome = self._attempt(replica, call, request, missing, is_new or lacked_graph, stream)
            if not isinstance(outcome, NotHeldError):
                replica.results.has_others |= bool(strays)
                if request.graph_key:
                    self._note_sent(request, start)
                if not isinstance(outcome, Exception):
                    replica.has.update(keys)
                return outcome
            miss = outcome

    def _note_sent(self, request: Request, start: float) -> None:
        if len(self._seconds_by_graph) >= _GRAPHS_REMEMBERED:
            self._seconds_by_graph.clear()  # forgetting one only costs sending it once more
        self._seconds_by_graph[request.graph_key] = time.monotonic() - start

    def _attempt(
        self, replica: Replica, call: CallFuture, request: Request, missing: set[bytes], with_graph: bool, stream: bool
    ) -> Outcome:
        keys = request.held_keys
        arrays = {name: x for name, x in request.arrays.items() if name not in keys or keys[name] in missing}
        nbytes = sum([each.nbytes for each in arrays.values()])
        chunked = stream or rpc.is_large(self._link, nbytes, request.plan.result_bytes)
        call.message = request.write_in_full(arrays, chunked=chunked, with_graph=with_graph)
        if stream:
            return rpc.stream(self._link, replica, call, arrays, keys)
        if chunked:
            return rpc.share_or_stream(self._link, replica, call, arrays)
        return rpc.send_alone(self._link, replica, [call], rpc.time_left(call))[0]


def lacks_what_it_was_sent(request: Request) -> InternalError:
    return InternalError(f"{request.plan.op}: the server lacks an array or a graph that it was sent")
