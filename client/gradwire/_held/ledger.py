"""Which results are still in use, and which servers have them.

Collection does the bookkeeping, so that a Ctrl-C can leave nothing behind. The callbacks of its weak references are
not Python code, in which a Ctrl-C would be lost, and take no lock, since they may run anywhere.
"""

import functools
import os
import time
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from gradwire._held.results import Handle, Origin
from gradwire_graph.wire.held_results import NAME_BYTES
from gradwire_proto.v1 import service_pb2 as pb

# The name of a call, and the positions of those of its results that are no longer needed. None at all means every one.
Release = tuple[bytes, tuple[int, ...]]

_RELEASES_PER_MESSAGE = 4096


@dataclass(eq=False)
class Run:
    """One run of a call on one server, which holds its results under this name until the run is collected."""

    name: bytes
    server_id: bytes
    positions: set[int]
    started: float = field(default_factory=time.monotonic)


class RemoteResults:
    """The runs at one address."""

    def __init__(self) -> None:
        self.server_id = b""  # of the one server there that is to have them
        self.has_others = False  # whether calls to the address have been seen to reach other servers too
        self.runs: dict[bytes, weakref.ref[Run]] = {}  # by name, until the server has heard of their release
        self._releases: dict[Release, object] = {}

    def new_run(self, positions: Iterable[int]) -> Run:
        """Before its call is sent. If that fails, dropping the run frees whatever it may have left."""
        run = Run(os.urandom(NAME_BYTES), self.server_id, set(positions))
        self.runs[run.name] = weakref.ref(run, functools.partial(self._releases.__setitem__, (run.name, ())))
        return run

    def names_in_use(self) -> list[bytes]:
        return [name for name, run in self.runs.copy().items() if run()]

    def keep_only(self, run: Run, positions: set[int]) -> None:
        if unneeded := run.positions - positions:
            self._releases[run.name, tuple(unneeded)] = None
            run.positions -= unneeded

    def releases(self) -> list[Release]:
        """They stay on this list until they are `heard`."""
        return list(self._releases)[:_RELEASES_PER_MESSAGE]

    def heard(self, releases: Iterable[Release]) -> None:
        for name, positions in releases:
            if not positions:
                self.runs.pop(name, None)
            self._releases.pop((name, positions), None)


def write_releases(releases: Iterable[Release]) -> list[pb.ReleasedResults]:
    return [pb.ReleasedResults(name=name, positions=positions) for name, positions in releases]


@dataclass(slots=True)
class _Entry:
    handles: set[weakref.ref[Handle]] = field(default_factory=set)
    runs: dict[RemoteResults, Run] = field(default_factory=dict)  # the latest last

    def live_handles(self) -> list[Handle]:
        return [handle for each in self.handles.copy() if (handle := each())]


class Ledger:
    """Of one client in one process. For any thread.

    It has no lock, so that a signal's handler can fetch a checkpoint whatever it has interrupted. It loops only over
    copies, and at worst a race has a result released early, and so replayed.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._entries: dict[Origin, _Entry] = {}
        self._changed: dict[Origin, object] = {}  # those that have lost a handle, each with a new object every time
        self._unsaved: set[Origin] = set()  # among them are all that have a result in use that is not saved

    def track(self, origin: Origin, handles: Iterable[Handle], run: tuple[RemoteResults, Run] | None = None) -> None:
        """Notes some uses of a call's results, and perhaps a run that has just made them."""
        on_drop = functools.partial(self._changed.__setitem__, origin)
        references = [weakref.ref(handle, on_drop) for handle in handles]
        entry = self._entries.setdefault(origin, _Entry())
        entry.handles.update(references)
        self._unsaved.add(origin)
        if run:
            entry.runs.pop(run[0], None)
            entry.runs[run[0]] = run[1]
            if len(run[1].positions) > len(references):
                self._changed[origin] = object()

    def run_with(self, origin: Origin, remote: RemoteResults, positions: Iterable[int]) -> Run | None:
        """The run that should have these results there."""
        run = entry.runs.get(remote) if (entry := self._entries.get(origin)) else None
        return run if run and run.server_id == remote.server_id and run.positions.issuperset(positions) else None

    def forget(self, origin: Origin, remote: RemoteResults, run: Run) -> None:
        """A server has lost this run."""
        if (entry := self._entries.get(origin)) and entry.runs.get(remote) is run:
            entry.runs.pop(remote, None)

    def places_of(self, origin: Origin) -> list[RemoteResults]:
        """Where its results should be, starting with the latest place."""
        runs = entry.runs.copy() if (entry := self._entries.get(origin)) else {}
        return [remote for remote, run in reversed(runs.items()) if run.server_id == remote.server_id]

    def home(self, reads: Mapping[Origin, Mapping[str, Handle]], up: Collection[RemoteResults]) -> RemoteResults | None:
        """The place of the largest of these results that are anywhere to be had."""

        def size(origin: Origin) -> int:
            return sum([handle.result.spec.nbytes for handle in reads[origin].values()])

        origins = sorted(reads, key=size, reverse=True) if len(reads) > 1 else reads
        return next((remote for origin in origins for remote in self.places_of(origin) if remote in up), None)

    def handles_of(self, origin: Origin) -> list[Handle]:
        return entry.live_handles() if (entry := self._entries.get(origin)) else []

    def unsaved(self) -> list[Handle]:
        """A handle of each result that is in use and has not been saved, starting with the latest."""
        found: list[Handle] = []
        for origin in sorted(self._unsaved.copy(), key=lambda each: -each.number):
            handles = {each.result: each for each in self.handles_of(origin) if not each.result.is_saved}
            found += handles.values()
            if not handles:
                self._unsaved.discard(origin)
        return found

    def sweep(self) -> None:
        """Adds the results that have lost their last handle to their servers' releases."""
        for origin, change in self._changed.copy().items():
            self._release_unused(origin)
            # Only now, in case of a Ctrl-C. If another handle has gone meanwhile, the next sweep must look again.
            if (latest := self._changed.pop(origin, change)) is not change:
                self._changed[origin] = latest

    def clear(self) -> None:
        self._entries.clear()

    def _release_unused(self, origin: Origin) -> None:
        if (entry := self._entries.get(origin)) is None:
            return
        if not (handles := entry.live_handles()):
            entry.runs.clear()
            self._unsaved.discard(origin)
            self._entries.pop(origin, None)
            return
        entry.handles.difference_update([each for each in entry.handles.copy() if not each()])
        for remote, run in entry.runs.copy().items():
            remote.keep_only(run, {handle.result.position for handle in handles})
