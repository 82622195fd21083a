"""Which replicas are up, and which of them gets the next call."""

import contextlib
import math
import operator
import os
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import grpc

from gradwire._calls.future import CallFuture, Clock, Outcome
from gradwire._calls.request import Request
from gradwire._held import placement
from gradwire._held.ledger import Ledger
from gradwire._transport import failures
from gradwire._transport.replica import Replica
from gradwire._transport.settings import TLS, Settings
from gradwire._transport.shared_memory import Buffer, Buffers
from gradwire._transport.stream import PackStream, Stream
from gradwire_graph.plans import Plan
from gradwire_graph.wire.calls import HOLDER_KEY
from gradwire_proto import errors, pem
from gradwire_proto.dtypes import Array

_SERVING = b"\x08\x01"  # spares clients the health package
_PROBE_PAUSE = 0.05
# How long a call with held arrays waits to hear from every replica, so that all processes choose among the same ones.
_FIRST_PROBE_SECONDS = 1.0
# On a slow link a ping may wait behind a message. After one has timed out, new connections allow for that for a while.
_SLOW_BYTES, _SLOW_SECONDS = 64 << 10, 600.0
# An overloaded server refuses a call at least this often, so a call that runs out of time this soon after was refused.
_OVERLOAD_SECONDS = 2.0
_DEADLINE = operator.attrgetter("deadline")

SEE_THE_LOGS = "it may be the cause, as by using up their memory, so see the servers' logs."
# A channel whose name has no records asks ever less often, up to two minutes apart, and a new one asks at once.
# So a replica that has been down for this long gets new channels.
_RESOLVE_PAUSE = 5.0


class Link:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metadata: tuple[tuple[str, str], ...] = ((HOLDER_KEY, os.urandom(8).hex()),)
        if settings.token:
            self.metadata += (("authorization", f"Bearer {settings.token}"),)
        self.answered = False
        self.closed = False
        # Before a fork no RPC may start, and those in flight are waited for.
        self.paused = False
        self.in_flight: set[object] = set()
        credentials = settings.credentials()
        self.replicas = [Replica(address, credentials) for address in settings.addresses]
        self.buffers = Buffers()
        self.ledger = Ledger()
        self._overload = (-math.inf, "")  # when a server last said so, and in what words
        self._turn = 0
        self._all_heard_by = math.inf
        # Held as the lock itself: a Ctrl-C inside Condition.__enter__ would leave it locked.
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def ready(self, request: Request) -> Replica | None:
        """The replica for a call, if it is up. This never waits, and leaves the turn where it is."""
        if (request.held or request.state) and len(self.replicas) > 1 and (up := self.replicas_up()):
            replica = self._home(up, request, self._turn)
        else:
            replica = self.replicas[self._turn % len(self.replicas)]
        return replica if replica.up and not self.paused else None

    def take_turn(self) -> int:
        """Advances the round robin. Call it once for each RPC, or some replicas may be skipped every time."""
        self._turn += 1
        return self._turn - 1

    @contextlib.contextmanager
    def rpc_may_start(self) -> Iterator[bool]:
        """A fork waits for the block to end."""
        self.in_flight.add(ticket := object())
        try:
            yield not (self.paused or self.closed)
        finally:
            self.in_flight.discard(ticket)

    def end_lasting_rpcs(self) -> None:
        for each in list(self.in_flight):
            if isinstance(each, Stream | PackStream):
                each.end()
            elif isinstance(each, grpc.Future):
                each.cancel()

    def buffer_for(self, replica: Replica, arrays: Mapping[str, Array], plan: Plan) -> Buffer | None:
        """Shared memory with a call's arrays in it, if they can travel to the replica in that way."""
        return self.buffers.filled_with(arrays.values(), plan) if replica.shares_memory else None

    def replicas_up(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.up]

    def reachable(self) -> bool:
        """Whether any replica is up. This never waits, but it starts to look for those that are down."""
        with self._lock:
            if not self.closed:
                self._probe_those_down(timeout=1.0)
            return bool(self.replicas_up())

    def serving(self, timeout: float) -> bool:
        """Whether every replica's health service says SERVING."""
        for replica in self.replicas:
            try:
                if replica.check_health(b"", timeout=timeout) != _SERVING:
                    return False
            except grpc.RpcError as error:
                raise errors.UnavailableError(f"health: {replica.address}: {error.details()}") from None
        return True

    def pick_for(self, calls: Sequence[CallFuture]) -> Replica | None:
        """As `pick`, until the last deadline of `calls`."""
        if self.answered:
            return self.pick(max(calls, key=_DEADLINE).clock, calls)
        return self.pick(max([call.clock for call in calls], key=lambda clock: clock.deadline(False)), calls)

    def pick(self, clock: Clock, calls: Sequence[CallFuture] = ()) -> Replica | None:
        """The next replica that is up. Waits for one while the clock runs and not all `calls` have ended."""
        placed = next((each for call in calls if (each := call.request) and (each.held or each.state)), None)
        with self._lock:
            while not self.closed and (left := clock.deadline(self.answered) - time.monotonic()) > 0:
                up = self.replicas_up()
                for replica in up:
                    if 0 < replica.slow_until < time.monotonic():
                        replica.slow_until = 0
                        replica.open()
                if len(up) < len(self.replicas):
                    self._probe_those_down(clock.timeouts.connect)
                if up and not self.paused:
                    if not placed or len(self.replicas) == 1:
                        return up[self.take_turn() % len(up)]
                    if time.monotonic() > self._all_heard_by or all(x.up or x.next_probe for x in self.replicas):
                        return self._home(up, placed, self.take_turn())
                if calls and all(call.ended for call in calls):
                    break
                self._changed.wait(min(left, _PROBE_PAUSE))
        return None

    def failure(self, replica: Replica, error: Any, sent_bytes: int = 0) -> errors.GradwireError | None:
        """What a failed RPC means for its calls. None means that they go on if they have the time."""
        if failures.is_overloaded(error):
            self._overload = (time.monotonic(), error.details())
            return None
        if failures.is_transient(error):
            if failures.is_ping_timeout(error) and not replica.slow_until and sent_bytes > _SLOW_BYTES:
                replica.slow_until = time.monotonic() + _SLOW_SECONDS
                replica.open()
            self.mark_down(replica, error.details())
            return None
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            return None
        return failures.error_for(replica.address, error)

    def mark_down(self, replica: Replica, trouble: str) -> None:
        with self._lock:
            if replica.up:
                replica.went_down = time.monotonic()
            replica.up, replica.trouble = False, trouble
            replica.has.clear()
            replica.pack_streams.clear()  # or each would count as another server lost
            replica.next_probe = time.monotonic() + _PROBE_PAUSE

    def expire(self, calls: Sequence[CallFuture]) -> list[tuple[CallFuture, Outcome]]:
        lost = [call.request.servers_lost if call.request else 0 for call in calls]
        return [(call, self.expiry(call.plan.op, call.clock, count)) for call, count in zip(calls, lost, strict=True)]

    def expiry(self, op: str, clock: Clock, servers_lost: int = 0) -> errors.GradwireError:
        """The error for a call that has been given up on."""
        if self.closed:
            return errors.UnavailableError(f"{op}: the client for {self.settings} is closed")
        allowed = clock.allowed(self.answered)
        when, words = self._overload
        if time.monotonic() - when < min(allowed, _OVERLOAD_SECONDS):
            return errors.UnavailableError(f"{op}: {self.settings} did not take the call within {allowed:g} s: {words}")
        if self.replicas_up():
            return errors.DeadlineExceededError(f"{op}: no result from {self.settings} within {allowed:g} s")
        troubles = "; ".join(dict.fromkeys(replica.trouble for replica in self.replicas))
        if servers_lost:
            servers = "A server" if servers_lost == 1 else f"{servers_lost} servers"
            advice = f"{servers} died under this call; {SEE_THE_LOGS} "
        elif failures.is_bad_handshake(troubles):
            advice = (
                "The TLS handshake failed: check that the server speaks TLS, and its certificate's name and authority. "
            )
        else:
            advice = f"Is gradwire-server running there? {_tls_note(self.settings.tls)}"
        return errors.UnavailableError(
            f"{op}: no server at {self.settings} answered within {allowed:g} s. {advice}({troubles})"
        )

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._changed.notify_all()
        self.end_lasting_rpcs()
        self.close_channels()
        self.buffers.close()

    def close_channels(self) -> None:
        for replica in self.replicas:
            for channel in replica.channels:
                channel.close()

    def reopen_channels(self) -> None:
        for replica in [] if self.closed else self.replicas:
            replica.open()

    def _home(self, up: Sequence[Replica], request: Request, turn: int) -> Replica:
        """A call follows its held results, however busy their replica is, since moving them takes a replay."""
        if request.state:
            replicas = {replica.results: replica for replica in up}
            if home := self.ledger.home(request.state.reads, replicas):
                return replicas[home]
        return placement.choose(up, request.held.values(), turn) if request.held else up[turn % len(up)]

    def _probe_those_down(self, timeout: float) -> None:
        for replica in self.replicas:
            if not (replica.up or replica.probe or self.paused) and time.monotonic() >= replica.next_probe:
                if time.monotonic() > max(replica.opened, replica.went_down) + _RESOLVE_PAUSE:
                    replica.open()
                # A probe that fails at once tells why. One that waits sees the server the moment it is back.
                replica.probes += 1
                waits = replica.probes % 2 == 0
                replica.probe = replica.describe.future(
                    b"",
                    timeout=min(max(timeout, 1.0), _RESOLVE_PAUSE) if waits else max(timeout, 1.0),
                    metadata=self.metadata,
                    wait_for_ready=waits,
                )
                replica.probe.add_done_callback(lambda probe, replica=replica: self._on_probe(replica, probe))

    def _on_probe(self, replica: Replica, probe: Any) -> None:
        with self._lock:
            replica.probe = None
            if failures.is_transient(probe) and not failures.is_overloaded(probe):
                self.mark_down(replica, probe.details())
            elif probe.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
                # Even a refusal is an answer: the call itself will bring it to the caller.
                if probe.code() == grpc.StatusCode.OK:
                    replica.note_description(probe.result(), was_down=True)
                replica.up = self.answered = True
                self._all_heard_by = min(self._all_heard_by, time.monotonic() + _FIRST_PROBE_SECONDS)
            self._changed.notify_all()


def _tls_note(tls: TLS | None) -> str:
    """A server that wants TLS or a client certificate just hangs up, so the error says what this client has."""
    if tls is None:
        return "This client connects without TLS. "
    note = "This client connects without a client certificate. " if tls.cert is None else ""
    return f"{note}{pem.KEY_TYPES}. "
