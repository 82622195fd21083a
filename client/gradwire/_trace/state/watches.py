"""One piece of state, and how it was when it was first seen."""

import enum
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from gradwire._trace.arrays.tracer import Tracer
from gradwire._trace.state.readings import MISSING, same


class Kind(enum.Enum):
    VARIABLE = enum.auto()  # or an attribute
    TABLE = enum.auto()  # the contents of a dict or a set
    CONTENTS = enum.auto()  # of any other container, or of an array
    ITERATOR = enum.auto()
    INTERNAL = enum.auto()  # of a library's object, which may well keep caches of its own
    GENERATOR = enum.auto()  # of random numbers
    UNNAMED_GENERATOR = enum.auto()  # a global one that the code does not name, so another thread may be its user


class Watch(NamedTuple):
    kind: Kind
    path: str  # how the user's code spells it
    key: Hashable  # the same for every watch of this state
    read: Callable[[], Any]
    seen: Any

    @property
    def is_random(self) -> bool:
        return self.kind in (Kind.GENERATOR, Kind.UNNAMED_GENERATOR)

    @property
    def is_users_data(self) -> bool:
        return not self.is_random and self.kind is not Kind.INTERNAL

    def has_changed(self) -> bool:
        try:
            now = self.read()
        except RuntimeError:  # another thread is changing a container
            return True
        return now is not self.seen and not same(now, self.seen)

    def holds_tracer(self) -> bool:
        now = self.read()
        return Tracer in map(type, now if type(now) is tuple else [now])

    def was_only_filled(self) -> bool:
        """Whether all that it had is still there, as when a cache gets a new entry."""
        if self.kind is Kind.TABLE:
            return set(map(id, self.seen[1:])) <= set(map(id, self.read())) and self.read()[0] > self.seen[0]
        return self.kind is Kind.VARIABLE and (self.seen is None or self.seen is MISSING)


def likeliest_cause(changes: Sequence[Watch]) -> Watch | None:
    """Of a result that is not repeated."""
    order = Kind.GENERATOR, Kind.ITERATOR, Kind.VARIABLE, Kind.CONTENTS, Kind.TABLE, Kind.UNNAMED_GENERATOR
    return next((each for kind in (*order, Kind.INTERNAL) for each in changes if each.kind is kind), None)
