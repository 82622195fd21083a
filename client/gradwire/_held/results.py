"""A result that stays on a server, and what the client keeps so that no loss of a server can take it away.

    HeldResult -> Handle -> Result -> Recipe -> the Results that its call read -> their Recipes -> ...

A server keeps a result for as long as it has a handle. A recipe has none of its inputs' handles, so the server frees a
loop's old states, while the client can still compute them again. Saving a result's values cuts the chain there, and
Python then frees all that came before.
"""

import itertools
from collections.abc import Collection, Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from gradwire._held.array import Held, for_child
from gradwire_graph.wire.losses import TracedPlan
from gradwire_proto.dtypes import Array
from gradwire_proto.errors import GradwireError, UnavailableError
from gradwire_proto.spec import Spec

_numbers = itertools.count()


class ResultUnavailableError(UnavailableError):
    """A held result cannot be had from any server.

    `step` is the latest step that the client has a snapshot of. `snapshot` is what that step's call returned, with
    arrays for the held results that the next step read, and None for the others. At step 0 there is none.
    """

    step = 0
    snapshot: Any = None


class Owner(Protocol):
    """The client whose call made some results."""

    def _save(self, handles: Collection["Handle"]) -> None: ...
    def _save_if_reachable(self, handles: Collection["Handle"]) -> None: ...
    def _release_results(self) -> None: ...


class Layout(Protocol):
    """The tree in which a call returned its results."""

    def with_only(self, arrays: Mapping[int, Array]) -> Any: ...


class Origin:
    """A call that held some of its results."""

    __slots__ = "layout", "ledger", "number", "owner", "step"

    def __init__(self, owner: Owner, ledger: Any, layout: Layout, reads: Collection["Origin"]) -> None:
        self.owner, self.ledger, self.layout = owner, ledger, layout
        self.number = next(_numbers)  # greater than that of any call whose results it read
        self.step: int = 1 + max([each.step for each in reads], default=0)


class Recipe(NamedTuple):
    """All that it takes to make a call again."""

    plan: TracedPlan
    graph_key: bytes
    hold: tuple[int, ...]
    arrays: dict[str, Array]  # copies of those that travelled, and the held ones, which may since have been closed
    held_keys: Mapping[str, bytes]
    reads: dict[Origin, dict[str, "Result"]]


class Result:
    """One array of a call's. It has a recipe until it is saved.

    A replay of its call gives it the recipe back. Its old values then serve only if the new ones cannot be had.
    """

    __slots__ = "origin", "position", "recipe", "spec", "values"

    def __init__(self, origin: Origin, position: int, spec: Spec, recipe: Recipe) -> None:
        self.origin, self.position, self.spec = origin, position, spec
        self.recipe: Recipe | None = recipe
        self.values: Array | None = None

    @property
    def is_saved(self) -> bool:
        return self.recipe is None

    def save(self, values: Array) -> None:
        values.flags.writeable = False
        self.values = values  # first, since another thread may be looking at the recipe
        self.recipe = None


class Handle:
    """A use of a result, by the caller, by a call in progress, by a snapshot or by a replay."""

    __slots__ = "__weakref__", "_held", "result"

    def __init__(self, result: Result) -> None:
        self.result = result
        self._held: Held | None = None

    def as_held_array(self) -> Held:
        """A result that has been saved goes to a server that lacks it, or to a worker, as any held array does."""
        assert self.result.values is not None
        if self._held is None or self._held._snapshot is not self.result.values:
            self._held = Held(self.result.values)
        return self._held


class HeldResult(Held):
    """Its values are fetched when they are first read. It has a handle in place of a held array's snapshot and key."""

    def __init__(self, handle: Handle) -> None:
        self._handle: Handle | None = handle
        self.shape, self.dtype = handle.result.spec.shape, handle.result.spec.dtype

    def close(self) -> None:
        if self._handle is not None:
            owner, self._handle = self._handle.result.origin.owner, None
            owner._release_results()

    def __copy__(self) -> Self:
        return type(self)(self._open_handle())

    def __deepcopy__(self, _: object) -> Self:
        return self.__copy__()

    def _is_closed(self) -> bool:
        return self._handle is None

    def _open_handle(self) -> Handle:
        if self._handle is None:
            raise self._closed_error()
        return self._handle

    def _handle_with_values(self) -> Handle:
        if not (handle := self._open_handle()).result.is_saved:
            save(handle.result.origin.owner, [handle])
        return handle

    def _array(self) -> Array:
        values = self._handle_with_values().result.values
        assert values is not None
        return values


def save(client: Owner, handles: Collection[Handle]) -> None:
    """Gives each result its values."""
    if all(handle.result.is_saved for handle in handles):
        return
    try:
        client._save(handles)
    except ResultUnavailableError:
        raise
    except GradwireError as error:
        if missing := [handle.result for handle in handles if handle.result.values is None]:
            raise unavailable(missing, str(error)) from error


def unavailable(results: Collection[Result], cause: str) -> ResultUnavailableError:
    """It tells of the latest of the results."""
    latest = max(results, key=lambda result: result.origin.step)
    step, snapshot = _last_snapshot(latest)
    if snapshot is None:
        remedy = "No snapshot comes before it, so the job can go on only from step 0"
    else:
        remedy = f"The job can go on from step {step}, whose results are this error's `snapshot`"
    error = ResultUnavailableError(f"the held result of step {latest.origin.step} cannot be had. {remedy}. ({cause})")
    error.step, error.snapshot = step, snapshot
    return error


def _last_snapshot(result: Result) -> tuple[int, Any]:
    """It follows the longest chain of calls back, to the first whose results have been saved."""
    while (recipe := result.recipe) and recipe.reads:
        origin = max(recipe.reads, key=lambda each: each.step)
        inputs = recipe.reads[origin].values()
        if not (unsaved := [each for each in inputs if each.values is None]):
            return origin.step, origin.layout.with_only({each.position: np.array(each.values) for each in inputs})
        result = unsaved[0]
    return 0, None


ForkingPickler.register(HeldResult, lambda held: for_child(held._handle_with_values().as_held_array()))
