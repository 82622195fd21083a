"""Carries calls that hold results or read them, and keeps a recipe for each that holds some."""

import dataclasses
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradwire._calls.future import CallFuture, Outcome
from gradwire._calls.notices import Evictions
from gradwire._calls.request import References, Request, State, one_or_tuple
from gradwire._held.array import Held
from gradwire._held.ledger import Release, Run, write_releases
from gradwire._held.reading import HeldResult
from gradwire._held.results import Handle, Origin, Recipe, Result
from gradwire._held.snapshots import Snapshots
from gradwire._transport import rpc
from gradwire._transport.holding import Holding, lacks_what_it_was_sent
from gradwire._transport.keeper import Keeper
from gradwire._transport.link import Link
from gradwire._transport.replays import Done, Replayer
from gradwire._transport.replica import Replica
from gradwire._transport.threads import start_thread
from gradwire_graph.wire.held_results import FETCH, reference
from gradwire_proto.errors import NotHeldError
from gradwire_proto.v1 import service_pb2 as pb


class _Attempt(NamedTuple):
    """A call, as it goes to one server."""

    request: Request
    reads: dict[Run, Origin]
    releases: list[Release]
    run: Run | None  # if it holds results


class Stateful:
    def __init__(self, link: Link, keeper: Keeper, holding: Holding) -> None:
        self._ledger, self._keeper, self._holding = link.ledger, keeper, holding
        self.snapshots, self.evictions = Snapshots(link.ledger, start_thread), Evictions()
        self._replayer = Replayer(link.ledger, self.snapshots, self._make)

    def adopt(self, state: State) -> None:
        """Takes in the results of other clients, and those from before a fork, whose names mean nothing here."""
        for origin, handles in state.reads.items():
            if origin.ledger is not self._ledger:
                if origin.ledger.pid == os.getpid() and not self._ledger.places_of(origin):
                    origin.maker.client._save_if_reachable(handles.values())  # or else they will be replayed here
                self._ledger.track(origin, handles.values())

    def try_direct(self, replica: Replica, request: Request, timeout: float) -> Any:
        assert request.state is not None
        if replica.results.has_others or request.state.snapshot:
            return None
        if (attempt := self._attempt_at(replica, request)) is None:
            return None
        if (arrays := self._holding.try_direct(replica, attempt.request, timeout)) is None:
            return None
        replica.results.heard(attempt.releases)
        return self._finished(replica, request, Done(attempt.run, arrays))

    def send(self, link: Link, replica: Replica, calls: Sequence[CallFuture], timeout: float) -> list[Outcome]:
        (call,) = calls
        if (request := call.request) is None or (state := request.state) is None:
            raise rpc.AlreadyEndedError
        while (outcome := self._make(replica, call, request)) is None:
            if not state.may_replay:
                return [NotHeldError(f"{request.plan.op}: the server has lost a held result")]
            state.is_replaying = True
            if error := self._replayer.replay(replica, call, state):
                return [error]
        if not isinstance(outcome, Done):
            return [request.finished(outcome)]
        results = self._finished(replica, request, outcome)
        if state.snapshot:
            state.snapshot(rpc.time_left(call) / 2)
        return [results]

    def _make(self, replica: Replica, call: CallFuture, request: Request) -> Done | Exception | None:
        """None if some input must be replayed first."""
        assert request.state is not None
        request.state.is_replaying = False
        while attempt := self._attempt_at(replica, request):
            if call.ended:
                raise rpc.AlreadyEndedError
            if request.plan.op == FETCH and attempt.request.held:  # some have been saved meanwhile
                return Done(attempt.run, ())
            outcome = self._holding.supply(replica, call, attempt.request)
            match outcome:
                case NotHeldError() if outcome.server_id:  # the server that had the results has gone
                    replica.note_server(outcome.server_id)
                case NotHeldError():
                    if not self._forget_lost(replica, attempt, set(outcome.keys)):
                        return lacks_what_it_was_sent(request)
                case Exception():
                    return outcome
                case _:
                    replica.results.heard(attempt.releases)
                    return Done(attempt.run, outcome if isinstance(outcome, tuple) else (outcome,))
        return None

    def _forget_lost(self, replica: Replica, attempt: _Attempt, names: set[bytes]) -> bool:
        """Whether any of the names is that of a run which the attempt read."""
        lost = [run for run in attempt.reads if run.name in names]
        for run in lost:
            self.evictions.note(replica.address, replica.room, run.started)
            self._ledger.forget(attempt.reads[run], replica.results, run)
        return bool(lost)

    def _attempt_at(self, replica: Replica, request: Request) -> _Attempt | None:
        """It names the results that the server has, and brings the saved ones that it lacks. None if others remain."""
        assert request.state is not None
        remote, hold = replica.results, request.state.hold
        reads: dict[Run, Origin] = {}
        references: dict[str, bytes] = {}
        saved: dict[str, Held] = {}
        self._ledger.sweep()
        for origin, handles in request.state.reads.items():
            positions = [handle.result.position for handle in handles.values()]
            if run := self._ledger.run_with(origin, remote, positions):
                references.update(zip(handles, [reference(len(reads), each) for each in positions], strict=True))
                reads[run] = origin
            elif all(handle.result.is_saved for handle in handles.values()):
                saved.update({name: handle.as_held_array() for name, handle in handles.items()})
            else:
                return None

        run, releases = remote.new_run(hold.positions) if hold else None, remote.releases()
        names = pb.Names(
            reads=[each.name for each in reads], releases=write_releases(releases), server_id=remote.server_id
        )
        if run:
            names.name, names.server_id = run.name, run.server_id
        field = pb.Call(names=names, hold=hold.positions if hold else ()).SerializeToString()
        request = dataclasses.replace(request, references=References(field, references), finish=tuple)
        if saved:
            request.held = {**request.held, **saved}
            request.held_keys = {name: each._key for name, each in request.held.items()}
            arrays = request.arrays | {name: each._array() for name, each in saved.items()}
            request.arrays = {name: arrays[name] for name in request.plan.read if name in arrays}
        self._keeper.start()
        return _Attempt(request, reads, releases, run)

    def _finished(self, replica: Replica, request: Request, done: Done) -> Any:
        """What the caller gets. From now on, the results that the call has held can be computed again."""
        assert request.state is not None
        run, arrays = done
        reads, hold = request.state.reads, request.state.hold
        if hold is None or run is None:
            return request.finished(one_or_tuple(list(arrays)))
        inputs = {origin: {name: x.result for name, x in handles.items()} for origin, handles in reads.items()}
        recipe = Recipe(hold.plan, request.graph_key, hold.positions, request.arrays, request.held_keys, inputs)
        origin, specs = Origin(hold.maker, request.graph_key, self._ledger, reads), hold.plan.results
        handles = [Handle(Result(origin, position, specs[position], recipe)) for position in hold.positions]
        self._ledger.track(origin, handles, (replica.results, run))

        held_bytes, seconds = hold.plan.result_bytes - request.plan.result_bytes, time.monotonic() - run.started
        self.snapshots.note(recipe, request.held.values(), request.unheld_bytes, held_bytes, seconds)
        results: list[Any] = list(arrays)
        for position, handle in zip(hold.positions, handles, strict=True):
            results.insert(position, HeldResult(handle))
        return request.finished(tuple(results))
