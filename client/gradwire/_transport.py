"""Chooses how each call travels, and retries it until it has an outcome."""

import concurrent.futures
import functools
import random
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc
import numpy as np

from gradwire import _forking, _rpc
from gradwire._call import Call, Clock, Outcome, Timeouts, settle
from gradwire._holding import Holding
from gradwire._lane import Lane
from gradwire._link import Link
from gradwire._non_finite import FollowUp, Suspect
from gradwire._request import Request, one_or_tuple
from gradwire._rpc import Attempt
from gradwire._settings import Settings
from gradwire._threads import Watchdog, Workers
from gradwire_graph.wire import calls
from gradwire_proto.errors import DeadlineExceededError, GradwireError, UnavailableError
from gradwire_proto.v1 import service_pb2

# A reply waits for its slowest call, so only calls of at most this much work share a message.
_MAX_PACKED_WORK = 1 << 22
_PACK_BYTES, _PACK_WORK = 1 << 20, 1 << 34
# Each thousandfold of work has RPCs of its own, so that long calls never use up those of short ones.
_WORK_BITS_PER_LANE = 10
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_LIMIT_SECONDS = 1.0
_jitter = random.SystemRandom()  # the module's own generator is the training job's to seed


class Transport:
    def __init__(self, settings: Settings) -> None:
        self._link = Link(settings)
        _forking.watch(self._link)
        self._holding = Holding(self._link)
        self._workers = Workers()
        self._watchdog = Watchdog(self._link, self._workers)
        # With two in flight, the server works on one while the client builds the next.
        self._packed = Lane(self._delivery(_rpc.send_packed), self._workers, rpcs=2, pack_bytes=_PACK_BYTES)
        self._bare = threading.Lock()  # one at a time, so that the calls of many threads are still packed
        self._lanes: dict[tuple[Attempt, int], Lane] = {}
        self._step_limit = 0
        self._follow_up, self._follow_up_threads = FollowUp(), concurrent.futures.ThreadPoolExecutor(8)

    def call(self, request: Request, timeouts: Timeouts) -> Any:
        request = self._follow_up.adjusted(request)
        if type(result := self._call(request, timeouts)) is Suspect:
            return self._follow_up.result(request, result, functools.partial(self._call, timeouts=timeouts))
        return result

    def _call(self, request: Request, timeouts: Timeouts) -> Any:
        """A blocking call. A cheap one first tries a bare RPC, without the queue, future and watchdog.

        Calls are pure, so if anything but the promised result comes back, the full route simply starts over.
        """
        start = time.monotonic()
        if self._bare.acquire(blocking=False):
            try:
                self._link.in_flight.add(self._bare)
                if (result := self._try_bare(request, timeouts.total)) is not None:
                    return result
            finally:
                self._link.in_flight.discard(self._bare)
                self._bare.release()
        call = self.submit(request, timeouts, blocking=True, start=start)
        try:
            return call.result()
        except KeyboardInterrupt:
            call.cancel()
            raise

    def submit(self, request: Request, timeouts: Timeouts, *, blocking: bool, start: float | None = None) -> Call:
        request = request if blocking else self._follow_up.adjusted(request)
        plan, attempt, message = request.plan, self._attempt_for(request), b""
        if attempt is _rpc.send_packed or attempt is _rpc.send_alone:
            message = calls.write_call(plan, request.arrays, timed=request.timed)
        else:
            if attempt is _rpc.send_chunked:
                message = calls.write_call(plan, None, timed=request.timed)
            # A caller that does not wait may change its arrays, so they are copied.
            copy = not blocking and not request.copied
            request.arrays = {
                name: np.array(array, order="C") if copy and name not in request.held else np.asarray(array, order="C")
                for name, array in request.arrays.items()
            }
        short = self._holding.short_message(request) if request.finish else None
        call = Call(request, short or message, start or time.monotonic(), timeouts, self._watchdog.forget)
        if short:  # its held arrays do not travel, but a reply waits for the work of its whole pack
            attempt = self._holding.send_packed
            call.weight = max(len(short), plan.result_bytes, 4096, plan.work * _PACK_BYTES // _PACK_WORK)
        call.blocking = blocking
        self._watchdog.watch(call)
        self._lane_for(attempt, plan.work).submit(call, blocking=blocking)
        return call

    def describe(self, timeouts: Timeouts) -> service_pb2.DescribeResponse:
        link, clock = self._link, Clock.starting(timeouts)
        while replica := link.pick(clock):
            try:
                reply = replica.describe(b"", timeout=clock.deadline() - time.monotonic(), metadata=link.metadata)
                return _rpc.parse(service_pb2.DescribeResponse, reply)
            except grpc.RpcError as error:
                if failure := link.failure(replica, error):
                    raise type(failure)(f"describe: {failure}") from None
            time.sleep(_FIRST_PAUSE)
        raise link.expiry("describe", clock)

    def step_limit(self, steps: int, timeouts: Timeouts) -> int | None:
        """The server's limit on a loss that has so many steps so far, if it can be learnt without a long wait."""
        # Before a loss is refused the server is asked again, since it may have restarted with a higher limit.
        if steps > self._step_limit:
            try:
                brief = Timeouts(min(timeouts.total, _LIMIT_SECONDS), timeouts.connect)
                self._step_limit = self.describe(brief).limits.max_program_steps
            except GradwireError:
                return None
        return self._step_limit

    def serving(self, timeout: float) -> bool:
        return self._link.serving(timeout)

    def reachable(self) -> bool:
        return self._link.reachable()

    def close(self, grace: float) -> None:
        deadline = time.monotonic() + grace
        try:
            if self._bare.acquire(timeout=grace):
                self._bare.release()
            concurrent.futures.wait(self._watchdog.calls(), timeout=max(0, deadline - time.monotonic()))
            self._holding.release_all()
        finally:
            self._link.close()
            self._follow_up_threads.shutdown(wait=False)
            settle(self._link.expire(self._watchdog.calls()))

    def _try_bare(self, request: Request, timeout: float) -> Any:
        plan = request.plan
        if request.finish:
            return self._holding.try_bare(request, timeout)
        if plan.work > _MAX_PACKED_WORK or request.held:
            return None
        arrays = _rpc.try_bare(self._link, plan, calls.write_call(plan, request.arrays), timeout)
        return arrays and one_or_tuple(arrays)

    def _attempt_for(self, request: Request) -> Attempt:
        plan = request.plan
        if request.held or request.finish:
            return self._holding.send
        if plan.input_bytes > _rpc.MAX_INLINE_BYTES or plan.result_bytes > _rpc.MAX_INLINE_BYTES:
            return _rpc.send_chunked
        return _rpc.send_packed if plan.work <= _MAX_PACKED_WORK else _rpc.send_alone

    def _lane_for(self, attempt: Attempt, work: int) -> Lane:
        if attempt is _rpc.send_packed:
            return self._packed
        key = (attempt, work.bit_length() // _WORK_BITS_PER_LANE)
        if key not in self._lanes:
            packs = attempt == self._holding.send_packed
            rpcs = 2 if packs else 32 if attempt is _rpc.send_alone else 8
            self._lanes.setdefault(
                key, Lane(self._delivery(attempt), self._workers, rpcs=rpcs, pack_bytes=_PACK_BYTES * packs)
            )
        return self._lanes[key]

    def _delivery(self, attempt: Attempt) -> Callable[[list[Call]], list[tuple[Call, Outcome]]]:
        def deliver(pack: list[Call]) -> list[tuple[Call, Outcome]]:
            outcomes = []
            for call, outcome in _deliver(self._link, attempt, pack):
                if type(outcome) is Suspect and not call.blocking:
                    self._follow_up_threads.submit(self._settle_suspect, call, outcome)
                else:
                    outcomes.append((call, outcome))
            return outcomes

        return deliver

    def _settle_suspect(self, call: Call, suspect: Suspect) -> None:
        """For a future. A blocking call is followed up by its own thread."""
        if request := call.request:
            try:
                outcome = self._follow_up.result(request, suspect, lambda again: self._call(again, call.clock.timeouts))
            except Exception as error:  # a warning too, if a filter has made it an error
                outcome = error
            settle([(call, outcome)])


def _deliver(link: Link, attempt: Attempt, pack: list[Call]) -> list[tuple[Call, Outcome]]:
    """The outcome of each call in `pack` that has not ended by other means."""
    outcomes: list[tuple[Call, Outcome]] = []
    pauses, ticket = _back_off(), object()
    while pack := [call for call in pack if not call.ended]:
        if pause := next(pauses):
            time.sleep(max(0, min(pause, max([call.deadline for call in pack]) - time.monotonic())))
        replica = link.pick_for(pack)
        if replica is None:
            return outcomes + link.expire(pack)
        try:
            link.in_flight.add(ticket)
            if link.paused:
                continue
            results = attempt(link, replica, pack, max([call.deadline for call in pack]) - time.monotonic())
        except (_rpc.AlreadyEndedError, grpc.FutureCancelledError):
            continue
        except grpc.RpcError as error:
            # An RPC that we cancelled ourselves says nothing about the replica.
            if not all(call.ended for call in pack) and (failure := link.failure(replica, error)):
                return outcomes + [(call, type(failure)(f"{call.plan.op}: {failure}")) for call in pack]
            continue
        except Exception as error:
            # gRPC raises ValueError on a channel that has been closed. Nothing may leave a call hanging.
            if link.paused and isinstance(error, ValueError):
                continue
            return outcomes + (link.expire(pack) if link.closed else [(call, error) for call in pack])
        finally:
            link.in_flight.discard(ticket)
        tried, pack = pack, []
        for call, result in zip(tried, results, strict=True):
            if isinstance(result, UnavailableError):
                link.mark_down(replica, str(result))
                pack.append(call)
            else:
                late = isinstance(result, DeadlineExceededError)
                outcomes.append((call, link.expiry(call.plan.op, call.clock) if late else result))
    return outcomes


def _back_off() -> Iterator[float]:
    """The pause before each attempt. They double, and are spread so that refused clients do not return together."""
    yield 0
    pause = _FIRST_PAUSE
    while True:
        yield pause * _jitter.uniform(1, 2)
        pause = min(2 * pause, _LONGEST_PAUSE)


class PerProcess:
    """A transport for each process that uses it: channels and threads do not survive a fork."""

    def __init__(self, settings: Settings) -> None:
        settings.credentials()  # so that a missing file is reported now
        self.settings = settings
        self._closed = False
        # A parent's entries stay in its children, where even closing its channels could hang.
        self._transports: dict[int, Transport] = {}
        self._locks: dict[int, threading.Lock] = {}

    def get(self) -> Transport:
        if self._closed or _forking.pid not in self._transports:
            with self._locks.setdefault(_forking.pid, threading.Lock()):
                if self._closed:
                    raise UnavailableError(f"the client for {self.settings} is closed")
                if _forking.pid not in self._transports:
                    self._transports[_forking.pid] = Transport(self.settings)
        return self._transports[_forking.pid]

    def close(self, grace: float) -> None:
        with self._locks.setdefault(_forking.pid, threading.Lock()):
            self._closed = True
        if transport := self._transports.get(_forking.pid):
            transport.close(grace)

    def __reduce__(self) -> tuple[type["PerProcess"], tuple[Settings]]:
        return PerProcess, (self.settings,)
