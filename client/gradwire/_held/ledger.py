"""Which results are still in use, and which servers have them.

Collection does the bookkeeping, so that a Ctrl-C can leave nothing behind. The callbacks of its weak references are
not Python code, in which a Ctrl-C would be lost, and take no lock, since they may run anywhere.
"""

import functools
import os
import threading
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


class RemoteResults:
    """The runs at one address."""

    def __init__(self) -> None:
        self.server_id = b""  # of the one server there that is to have them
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
        return [handle for each in self.handles if (handle := each())]


class Ledger:
    """Of one client in one process. For any thread."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self._entries: dict[Origin, _Entry] = {}
        self._changed: dict[Origin, object] = {}  # those that have lost a handle since the last sweep
        self._unsaved: set[Origin] = set()  # among them are all that have a result in use with no values
        self._lock = threading.RLock()  # a signal's handler may well fetch a checkpoint

    def track(self, origin: Origin, handles: Iterable[Handle], run: tuple[RemoteResults, Run] | None = None) -> None:
        """Notes some uses of a call's results, and perhaps a run that has just made them."""
        on_drop = functools.partial(self._changed.__setitem__, origin)
        references = [weakref.ref(handle, on_drop) for handle in handles]
        with self._lock:
            entry = self._entries.setdefault(origin, _Entry())
            entry.handles.update(references)
            self._unsaved.add(origin)
            if run:
                entry.runs.pop(run[0], None)
                entry.runs[run[0]] = run[1]
                if len(run[1].positions) > len(references):
                    self._changed[origin] = None

    def run_with(self, origin: Origin, remote: RemoteResults, positions: Iterable[int]) -> Run | None:
        """The run that should have these results there."""
        run = entry.runs.get(remote) if (entry := self._entries.get(origin)) else None
        return run if run and run.server_id == remote.server_id and run.positions.issuperset(positions) else None

    def forget(self, origin: Origin, remote: RemoteResults, name: bytes) -> None:
        """A server has lost this run."""
        with self._lock:
            if (entry := self._entries.get(origin)) and (run := entry.runs.get(remote)) and run.name == name:
                del entry.runs[remote]

    def places_of(self, origin: Origin) -> list[RemoteResults]:
        """Where its results should be, starting with the latest place."""
        with self._lock:
            runs = entry.runs if (entry := self._entries.get(origin)) else {}
            return [remote for remote, run in reversed(runs.items()) if run.server_id == remote.server_id]

    def home(self, reads: Mapping[Origin, Mapping[str, Handle]], up: Collection[RemoteResults]) -> RemoteResults | None:
        """The place of the largest of these results that are anywhere to be had."""

        def size(origin: Origin) -> int:
            return sum([handle.result.spec.nbytes for handle in reads[origin].values()])

        origins = sorted(reads, key=size, reverse=True) if len(reads) > 1 else reads
        return next((remote for origin in origins for remote in self.places_of(origin) if remote in up), None)

    def handles_of(self, origin: Origin) -> list[Handle]:
        with self._lock:
            return entry.live_handles() if (entry := self._entries.get(origin)) else []

    def unsaved(self) -> list[Handle]:
        """A handle of each result that is in use and has not been saved, starting with the latest."""
        found: list[Handle] = []
        with self._lock:
            for origin in sorted(self._unsaved, key=lambda each: -each.number):
                handles = {each.result: each for each in self.handles_of(origin) if each.result.recipe is not None}
                found += handles.values()
                if not handles:
                    self._unsaved.remove(origin)
        return found

    def sweep(self) -> None:
        """Adds the results that have lost their last handle to their servers' releases."""
        with self._lock:
            for origin in list(self._changed):
                try:
                    self._changed.pop(origin, None)
                    self._release_unused(origin)
                except BaseException:  # a Ctrl-C
                    self._changed[origin] = None
                    raise

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()

    def _release_unused(self, origin: Origin) -> None:
        if (entry := self._entries.get(origin)) is None:
            return
        if not (handles := entry.live_handles()):
            self._unsaved.discard(origin)
            del self._entries[origin]
            return
        entry.handles = {each for each in entry.handles if each()}
        for remote, run in entry.runs.items():
            remote.keep_only(run, {handle.result.position for handle in handles})
