"""The calls that bring the values of held results to the client."""

from collections.abc import Callable, Collection, Sequence

from gradwire._calls.request import Reads, Request, State
from gradwire._held.ledger import Ledger
from gradwire._held.results import Handle
from gradwire_graph.loss import input_name
from gradwire_graph.wire.held_results import MAX_FETCHED, plan_fetch
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import TooLargeError

# One call takes about this much, so that it fits in shared memory and has little of a server's budget.
_PART_BYTES = 32 << 20


def fetch(ledger: Ledger, handles: Collection[Handle], call: Callable[[Request], object], *, may_replay: bool) -> None:
    """Saves each result. A replay takes back those of the same call that were saved before, so they come again."""
    replays, part_bytes = 0, _PART_BYTES
    while unsaved := {each.result: each for each in handles if not each.result.is_saved}:
        request = _request(part := _first_part(ledger, list(unsaved.values()), part_bytes))
        assert request.state is not None
        request.state.may_replay, request.state.replays = may_replay, replays
        try:
            call(request)
        except TooLargeError:
            if len(part) == 1 or not part_bytes:
                raise
            part_bytes = request.plan.result_bytes // 2
        replays = request.state.replays


def _first_part(ledger: Ledger, handles: Sequence[Handle], max_bytes: int) -> list[Handle]:
    """Of those that are in the same place as the first."""
    places = {origin: ledger.places_of(origin)[:1] for origin in {handle.result.origin for handle in handles}}
    part, nbytes = list[Handle](), 0
    for handle in handles:
        if places[handle.result.origin] == places[handles[0].result.origin]:
            nbytes += handle.result.spec.nbytes
            if part and (nbytes > max_bytes or len(part) == MAX_FETCHED):
                break
            part.append(handle)
    return part


def _request(handles: Sequence[Handle]) -> Request:
    def finish(arrays: Sequence[Array]) -> None:
        for handle, array in zip(handles, arrays, strict=False):  # there are none if another thread was quicker
            handle.result.save(array)

    reads: Reads = {}
    for index, handle in enumerate(handles):
        reads.setdefault(handle.result.origin, {})[input_name(index)] = handle
    plan = plan_fetch([handle.result.spec for handle in handles])
    return Request(plan, {}, {}, {}, 0, finish=finish, state=State(reads))
