"""The thread pool that CPU work is split over.

BLAS runs serially inside it. Its own pool would spin against this one, and make a short call wait for a long one's
threads.
"""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable

from gradwire_server.host import usable_cores


class Pool:
    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads or usable_cores()
        self._offers: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._helpers_to_start = self.threads - 1

    def split(self, size: int, step: int, task: Callable[[int, int], None]) -> None:
        """Call task(start, stop) over range(size), in runs of at most `step`, on every idle thread.

        The caller takes runs too, so it never waits for a busy pool, and a task may itself call this.
        """
        if size <= step:
            task(0, size)
            return
        if self._helpers_to_start:
            self._start_helpers()
        work = _Work(size, -(-size // step), task)
        for _ in range(min(self.threads, work.runs) - 1):
            self._offers.put(work)
        work.take_runs()
        work.wait()

    def share(self, size: int, least: int, task: Callable[[int, int], None]) -> None:
        """As `split`, in one run for each thread, of at least `least`. For tasks that keep no temporaries."""
        self.split(size, -(-size // max(1, min(self.threads, size // max(least, 1)))), task)

    def _start_helpers(self) -> None:
        """They start when first needed, and end with the pool."""
        count, self._helpers_to_start = self._helpers_to_start, 0
        for index in range(count):
            threading.Thread(target=_help, args=(self._offers,), name=f"cpu-{index}", daemon=True).start()
            weakref.finalize(self, self._offers.put, None).atexit = False


def _help(offers: "queue.SimpleQueue[_Work | None]") -> None:
    for work in iter(offers.get, None):
        work.take_runs()


class _Work:
    def __init__(self, size: int, runs: int, task: Callable[[int, int], None]) -> None:
        self.runs = runs
        self._size = size
        self._task: Callable[[int, int], None] | None = task
        self._taken, self._finished = itertools.count(), itertools.count(1)
        self._done = threading.Lock()  # held until the last run ends; far cheaper than an Event
        self._done.acquire()
        self._error: Exception | None = None

    def take_runs(self) -> None:
        while (run := next(self._taken)) < self.runs:
            try:
                if self._task is not None and self._error is None:
                    self._task(self._size * run // self.runs, self._size * (run + 1) // self.runs)
            except Exception as error:
                self._error = error
            if next(self._finished) == self.runs:
                self._done.release()

    def wait(self) -> None:
        self._done.acquire()
        # An offer may outlive the work in a busy pool's queue, and must not keep the arrays alive.
        self._task = None
        if self._error is not None:
            try:
                raise self._error
            finally:
                self._error = None
