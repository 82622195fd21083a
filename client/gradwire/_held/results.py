"""A result that stays on a server, and what the client keeps so that no loss of a server can take it away.

    HeldResult -> Handle -> Result -> Recipe -> the Results that its call read -> their Recipes -> ...

A server keeps a result for as long as it has a handle. A recipe has none of its inputs' handles, so the server frees a
loop's old states, while the client can still compute them again. Saving a result's values cuts the chain there, and
Python then frees all that came before.
"""

import itertools
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Protocol

from gradwire._held.array import Held
from gradwire_graph.wire.losses import TracedPlan
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec

_numbers = itertools.count()


class Owner(Protocol):
    """A client, as its results need it."""

    def _save(self, handles: Collection["Handle"]) -> None: ...
    def _save_if_reachable(self, handles: Collection["Handle"]) -> None: ...
    def _release_results(self) -> None: ...


class Maker(NamedTuple):
    client: Owner
    method: str
    function: object


class Origin:
    """A call that held some of its results."""

    __slots__ = "graph_key", "ledger", "maker", "number", "step"

    def __init__(self, maker: Maker, graph_key: bytes, ledger: Any, reads: Collection["Origin"]) -> None:
        self.maker, self.graph_key, self.ledger = maker, graph_key, ledger
        self.number = next(_numbers)  # greater than that of any call whose results it read
        self.step: int = 1 + max([each.step for each in reads], default=0)

    def is_like(self, other: "Origin") -> bool:
        """Whether both are steps of one kind. A shorter batch gives another graph, and a lambda another function."""
        is_same_function = self.maker.method == other.maker.method and self.maker.function is other.maker.function
        return is_same_function or self.graph_key == other.graph_key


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
