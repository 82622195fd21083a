"""Sends a pack of calls again and again, until each has an outcome."""

import random
import threading
import time
from collections.abc import Iterator

import grpc

from gradwire._calls.future import CallFuture, Outcome
from gradwire._transport import rpc
from gradwire._transport.failures import is_server_lost
from gradwire._transport.link import SEE_THE_LOGS, Link
from gradwire._transport.rpc import Attempt
from gradwire_proto.errors import DeadlineExceededError, UnavailableError

FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
# After so many servers have died under a call, it gets one last attempt. So that it does not take innocent calls down
# with it, that attempt has its own message, waits for this client's other last attempts, and starts at a random time.
_LOSSES_BEFORE_LAST_ATTEMPT = 2
_TURN_SECONDS = 2.0
_jitter = random.SystemRandom()  # the module's own generator is the training job's to seed

_Outcomes = list[tuple[CallFuture, Outcome]]


def deliver(link: Link, attempt: Attempt, pack: list[CallFuture], last_attempt_lock: threading.Lock) -> _Outcomes:
    """The outcome of each call in `pack` that has not ended by other means."""
    outcomes, to_isolate = _attempts(link, attempt, pack, _LOSSES_BEFORE_LAST_ATTEMPT)
    if to_isolate and link.pick_for(to_isolate):
        time.sleep(_jitter.uniform(0, _TURN_SECONDS))
    got_lock = True
    for call in to_isolate:
        timeout = _TURN_SECONDS if got_lock else 0  # after one timeout, stop waiting
        got_lock = last_attempt_lock.acquire(timeout=timeout)
        try:
            last_outcomes, lost_another = _attempts(link, attempt, [call], _servers_lost(call) + 1)
        finally:
            if got_lock:
                last_attempt_lock.release()
        outcomes += last_outcomes
        if lost_another:
            words = f"{call.plan.op}: {_servers_lost(call)} servers died under this call, so it was not sent again"
            outcomes.append((call, UnavailableError(f"{words}; {SEE_THE_LOGS}")))
    return outcomes


def _attempts(
    link: Link, attempt: Attempt, pack: list[CallFuture], max_losses: int
) -> tuple[_Outcomes, list[CallFuture]]:
    """The outcomes, and the calls that have none since so many servers died under them."""
    outcomes: _Outcomes = []
    pauses, ticket = _back_off(), object()
    while pack := [call for call in pack if not call.ended]:
        if pause := next(pauses):
            time.sleep(max(0, min(pause, max([call.deadline for call in pack]) - time.monotonic())))
        replica = link.pick_for(pack)
        if replica is None:
            return outcomes + link.expire(pack), []
        try:
            link.in_flight.add(ticket)
            if link.paused:
                continue
            results = attempt(link, replica, pack, max([call.deadline for call in pack]) - time.monotonic())
        except (rpc.AlreadyEndedError, grpc.FutureCancelledError):
            continue
        except grpc.RpcError as error:
            error.__traceback__ = None  # an RPC raises itself, and that cycle would keep the call's tensors alive
            if all(call.ended for call in pack):  # an RPC that we cancelled ourselves says nothing about the replica
                continue
            if failure := link.failure(replica, error, sum(len(call.message or b"") for call in pack)):
                return outcomes + [(call, type(failure)(f"{call.plan.op}: {failure}")) for call in pack], []
            if is_server_lost(error):
                for request in filter(None, [call.request for call in pack]):
                    request.note_lost_server()
            if max(map(_servers_lost, pack)) >= max_losses:
                return outcomes, pack
            continue
        except Exception as error:
            # gRPC raises ValueError on a channel that has been closed. Nothing may leave a call hanging.
            if link.paused and isinstance(error, ValueError):
                continue
            return outcomes + (link.expire(pack) if link.closed else [(call, error) for call in pack]), []
        finally:
            link.in_flight.discard(ticket)
        tried, pack = pack, []
        if not any(issubclass(kind, Exception) for kind in set(map(type, results))):  # as is usual
            return [*outcomes, *zip(tried, results, strict=True)], []
        for call, result in zip(tried, results, strict=True):
            if type(result) is UnavailableError:  # a server's own answer is of no subclass
                link.mark_down(replica, str(result))
                pack.append(call)
            else:
                late = isinstance(result, DeadlineExceededError)
                outcomes.append((call, link.expiry(call.plan.op, call.clock) if late else result))
    return outcomes, []


def _servers_lost(call: CallFuture) -> int:
    return request.servers_lost if (request := call.request) else 0


def _back_off() -> Iterator[float]:
    """The pause before each attempt. They double, and are spread so that refused clients do not return together."""
    yield 0
    pause = FIRST_PAUSE
    while True:
        yield pause * _jitter.uniform(1, 2)
        pause = min(2 * pause, _LONGEST_PAUSE)
