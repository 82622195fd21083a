"""Makes calls again, for a server that lacks some held results."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire._calls.future import CallFuture
from gradwire._calls.request import Hold, Reads, Request, State
from gradwire._held.array import Held
from gradwire._held.ledger import Ledger, RemoteResults, Run
from gradwire._held.reading import unavailable
from gradwire._held.results import Handle, Origin, Recipe, Result
from gradwire._held.snapshots import Snapshots
from gradwire._transport import rpc
from gradwire._transport.replica import Replica
from gradwire_graph.wire.held_results import sent_part
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import DeadlineExceededError, UnavailableError

# After so many replays have been cut short or evicted, the next fetches each step's results. That is slow, but it
# never has to go back.
_MAX_PLAIN_REPLAYS = 2
_LOCK_SECONDS = 0.1


class Done(NamedTuple):
    """A call that has succeeded."""

    run: Run | None  # if it has held results
    arrays: Sequence[Array]  # the results that came back


# Makes one call. It gives None if the server lacks an input that only a replay can supply.
Make = Callable[[Replica, CallFuture, Request], Done | Exception | None]


class Replayer:
    def __init__(self, ledger: Ledger, snapshots: Snapshots, make: Make) -> None:
        self._ledger, self._snapshots, self._make = ledger, snapshots, make
        self._lock = threading.Lock()  # so that calls which need the same results replay them once
        self._steps_gained = 0

    def replay(self, replica: Replica, call: CallFuture, state: State) -> Exception | None:
        """Makes again the calls that lead to a call's missing inputs. It stops early if the server loses more."""
        self._wait_for_turn(call)
        try:
            replays = state.replays
            steps = _plan(self._ledger, replica.results, state.reads, saving=replays >= _MAX_PLAIN_REPLAYS)
            while steps:
                step = steps.popleft()  # which drops the handles of the one before, so the server frees its inputs
                outcome = self._make_within(replica, call, step.request)
                if not isinstance(outcome, Done):
                    return None if outcome is None else _replay_error(outcome, step.origin, state)
                state.replays = replays + 1  # one that only finds another loss at its first step does not count
                step.record(self._ledger, replica.results, outcome)
                self._snapshots.hurry()
                if step.origin.number > state.furthest_replayed:
                    state.furthest_replayed = step.origin.number
                    self._steps_gained += 1
                    call.restart_clock()
            return None
        finally:
            self._lock.release()

    def _wait_for_turn(self, call: CallFuture) -> None:
        """The replay that it waits for may well be of the same results, so that one's progress counts for it too."""
        steps_gained = self._steps_gained
        while not self._lock.acquire(timeout=_LOCK_SECONDS):
            if call.ended:
                raise rpc.AlreadyEndedError
            if steps_gained < self._steps_gained:
                steps_gained = self._steps_gained
                call.restart_clock()

    def _make_within(self, replica: Replica, call: CallFuture, request: Request) -> Done | Exception | None:
        """Another call, which ends if this one does."""
        inner = CallFuture(request, b"", *call.clock, on_end=lambda _: None)
        call.add_done_callback(lambda _: inner.cancel())
        try:
            return self._make(replica, inner, request)
        finally:
            inner.cancel()


def _replay_error(error: Exception, failed: Origin, state: State) -> Exception:
    if isinstance(error, UnavailableError | DeadlineExceededError):  # these are retried, or explained, as usual
        return error
    results = [handle.result for handles in state.reads.values() for handle in handles.values()]
    return unavailable(results, f"the server lost it, and the replay of step {failed.step} failed: {error}")


class _Step(NamedTuple):
    origin: Origin
    recipe: Recipe
    request: Request
    wanted: list[Handle]  # those of its results that later steps read

    def record(self, ledger: Ledger, remote: RemoteResults, done: Done) -> None:
        """Once it has been made. If it has held nothing, all its results have come back."""
        run, arrays = done
        in_use = [*self.wanted, *ledger.handles_of(self.origin)]
        for handle in in_use:
            if run:
                # Another server may round otherwise, and a snapshot must not mix the results of two runs.
                handle.result.recipe = self.recipe
            else:
                handle.result.save(arrays[handle.result.position])
        ledger.track(self.origin, self.wanted, (remote, run) if run else None)


def _plan(ledger: Ledger, remote: RemoteResults, reads: Reads, *, saving: bool) -> deque[_Step]:
    """The steps that lead to these results, in their first order. If `saving`, each sends its results back."""
    handles = {handle.result: handle for group in reads.values() for handle in group.values()}
    recipes: dict[Origin, tuple[Recipe, Reads]] = {}
    pending = [reads]  # a chain may be too long for recursion
    while pending:
        for origin, group in pending.pop().items():
            results = [handle.result for handle in group.values()]
            recipe = next((recipe for result in results if (recipe := result.recipe)), None)
            if origin in recipes or not recipe or ledger.run_with(origin, remote, [x.position for x in results]):
                continue
            pending.append(inputs := _handles_for(recipe, handles))
            recipes[origin] = recipe, inputs

    wanted: dict[Origin, list[Handle]] = {}
    for result, handle in handles.items():
        wanted.setdefault(result.origin, []).append(handle)
    for origin in wanted.keys() - recipes.keys():
        ledger.track(origin, wanted[origin])  # so that the server keeps them meanwhile
    return deque(
        _Step(origin, recipe, _request(origin, recipe, inputs, saving=saving), wanted[origin])
        for origin, (recipe, inputs) in sorted(recipes.items(), key=lambda item: item[0].number)
    )


def _handles_for(recipe: Recipe, handles: dict[Result, Handle]) -> Reads:
    """Steps that read the same result share its handle, which so lasts until the last of them has been made."""
    return {
        origin: {name: handles.setdefault(result, Handle(result)) for name, result in results.items()}
        for origin, results in recipe.reads.items()
    }


def _request(origin: Origin, recipe: Recipe, reads: Reads, *, saving: bool) -> Request:
    held = {name: Held(recipe.arrays[name], _key=key) for name, key in recipe.held_keys.items()}
    unheld_bytes = sum([array.nbytes for name, array in recipe.arrays.items() if name not in held])
    hold = None if saving else Hold(recipe.hold, recipe.plan, origin.maker)
    plan = recipe.plan if saving else sent_part(recipe.plan, recipe.hold)
    return Request(
        plan, recipe.arrays, held, recipe.held_keys, unheld_bytes, recipe.graph_key, state=State(reads, hold)
    )
