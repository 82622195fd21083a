"""Finds the changes to Python's state that a function makes too often, when it is traced again for its handlers.

Locally it runs once. A second trace repeats all that comes before the first check. And all that the first trace did
after that check is either repeated too, or lies on a path that should not have been taken.
"""

from collections.abc import Callable

from gradwire._trace.bytecode.names import Use
from gradwire._trace.state.snapshot import Roots, Snapshot
from gradwire._trace.state.watches import Kind, Watch, likeliest_cause
from gradwire._trace.user_code.places import SourcePlace, warn_at


class SurplusChanges:
    """For one call. A function that has no handler around a check is never looked at."""

    def __init__(self, roots: Callable[[], Roots]) -> None:
        self._roots = roots
        self._snapshot: Snapshot | None = None
        self._first_check: SourcePlace | None = None
        self._after_first_check: list[Watch] = []  # of the latest trace, and surplus only if there is another
        self._found: list[Watch] = []

    def trace_starts(self) -> None:
        if self._first_check:
            self._found += self._after_first_check
            self._snapshot = Snapshot(self._roots(), Use.UPDATED)

    def first_check_comes(self, place: SourcePlace) -> None:
        self._found += self._changes()
        self._snapshot, self._first_check = Snapshot(self._roots(), Use.UPDATED), place

    def trace_ends(self) -> None:
        self._after_first_check = self._changes()

    def warn(self) -> None:
        if (change := likeliest_cause(self._found)) and self._first_check:
            warn_at(
                self._first_check,
                f"the function was traced again for its handler, so it has changed `{change.path}` more often than it "
                'would locally; make that change outside the function, or use invalid="nan" in place of the handler',
            )

    def _changes(self) -> list[Watch]:
        snapshot, self._snapshot = self._snapshot, None
        if snapshot is None:
            return []
        changes = [each for each in snapshot.changes() if each.is_users_data or each.kind is Kind.GENERATOR]
        return [each for each in changes if not (snapshot.looks_up and each.was_only_filled())]  # as a cache is
