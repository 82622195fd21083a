"""Works out which calls to make again, for a server that lacks some held results."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from gradwire._calls.request import Hold, Reads, Request, State
from gradwire._held.array import Held
from gradwire._held.ledger import Ledger, RemoteResults, Run
from gradwire._held.results import Handle, Origin, Recipe, Result
from gradwire_graph.wire.held_results import sent_part
from gradwire_proto.dtypes import Array


class Step(NamedTuple):
    origin: Origin
    recipe: Recipe
    request: Request
    wanted: list[Handle]  # those of its results that later steps read

    def record(self, ledger: Ledger, remote: RemoteResults, run: Run | None, arrays: Sequence[Array]) -> None:
        """Once it has been made. Without a `run`, all its results have come back."""
        in_use = [*self.wanted, *ledger.handles_of(self.origin)]
        for handle in in_use:
            if run:
                # Another server may round otherwise, and a snapshot must not mix the results of two runs.
                handle.result.recipe = self.recipe
            else:
                handle.result.save(arrays[handle.result.position])
        ledger.track(self.origin, self.wanted, (remote, run) if run else None)


def plan_replay(ledger: Ledger, remote: RemoteResults, reads: Reads, *, saving: bool) -> deque[Step]:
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
        Step(origin, recipe, _request(origin, recipe, inputs, saving=saving), wanted[origin])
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
    hold = None if saving else Hold(recipe.hold, recipe.plan, origin.layout, origin.owner)
    plan = recipe.plan if saving else sent_part(recipe.plan, recipe.hold)
    return Request(
        plan, recipe.arrays, held, recipe.held_keys, unheld_bytes, recipe.graph_key, state=State(reads, hold)
    )
