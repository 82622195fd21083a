"""The processes that generate the load. The parent only directs them, so its own work never delays a call."""

import contextlib
import functools
import gc
import multiprocessing
import signal
import threading
import time
from collections.abc import Callable
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from gradwire._cli.load.generator import Generator, Traffic, Window
from gradwire._cli.load.tally import Step, Tally
from gradwire._client import Client
from gradwire_proto.errors import GradwireError, InternalError

# A new interpreter for each: a fork would inherit gRPC's and BLAS's threads in whatever state.
_SPAWN = multiprocessing.get_context("spawn")
_PROGRESS_SECONDS = 0.25


class _Member(NamedTuple):
    process: BaseProcess
    pipe: Connection
    counts: Any  # shared: calls completed, and errors


class Fleet:
    def __init__(self, client: Client, traffic: Traffic, interrupted: threading.Event) -> None:
        self._client = client
        self._traffic = traffic
        self._interrupted = interrupted
        self._stop = _SPAWN.RawValue("b")
        self._members: list[_Member] = []

    def run(
        self, step: Step, processes: int, lead: float, seconds: float, progress: Callable[[float, int, int], None]
    ) -> Tally:
        """Apply `step` for `lead` seconds and measure it for `seconds`, showing time, calls and errors so far."""
        shares = step.shares(processes)
        try:
            self._grow(len(shares))
            start, members = time.monotonic() + lead, self._members[: len(shares)]
            for member, share in zip(members, shares, strict=True):
                member.counts[:] = 0, 0
                member.pipe.send((share, Window(start, start + seconds)))
            pipes = [member.pipe for member in members]
            tallies: list[Tally] = []
            while pipes:
                self._stop.value = self._interrupted.is_set()
                ready = wait(pipes, _PROGRESS_SECONDS)
                tallies += [pipe.recv() for pipe in pipes if pipe in ready]
                pipes = [pipe for pipe in pipes if pipe not in ready]
                completed, errors = map(sum, zip(*(member.counts[:] for member in members), strict=True))
                progress(max(0.0, min(time.monotonic() - start, seconds)), completed, errors)
        except (EOFError, ConnectionError):
            raise InternalError("a process that generates the load has died; it may have run out of memory") from None
        return functools.reduce(Tally.merge, tallies)

    def close(self) -> None:
        for member in self._members:
            member.process.kill()
            member.process.join()

    def _grow(self, count: int) -> None:
        known = len(self._members)
        # Ctrl-C reaches the whole process group, but only the parent may act on it. Children inherit this mask.
        resource_tracker.ensure_running()  # starting it later would unblock the signal
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            while len(self._members) < count:
                (ours, theirs), counts = _SPAWN.Pipe(), _SPAWN.RawArray("q", 2)
                process = _SPAWN.Process(target=_serve, args=(theirs, counts, self._stop), daemon=True)
                process.start()
                theirs.close()
                self._members.append(_Member(process, ours, counts))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for member in self._members[known:]:
            member.pipe.send((self._client, self._traffic))
        for member in self._members[known:]:
            member.pipe.recv()


def _serve(pipe: Connection, counts: Any, stop: Any) -> None:
    parent = multiprocessing.parent_process()

    def keep_going(tally: Tally) -> bool:
        counts[:] = tally.completed, tally.errors.total()
        return not stop.value and parent is not None and parent.is_alive()

    with contextlib.suppress(EOFError, ConnectionError):  # the parent has gone
        client, traffic = pipe.recv()
        with contextlib.suppress(GradwireError):  # connecting is not part of any call's latency
            client.describe()
        gc.freeze()  # a pause to collect would pass for the server's latency
        pipe.send("ready")
        while True:
            pipe.send(Generator(client, traffic, *pipe.recv()).run(keep_going))
