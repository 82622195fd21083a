"""The client's background threads. They start on demand and end when idle, and never hold up an exit."""

import functools
import math
import queue
import threading
import time
from collections.abc import Callable

from gradwire._call import Call, settle
from gradwire._link import Link

_IDLE_SECONDS = 2.0
_SCAN_PAUSE = 0.005


class Workers:
    """A thread pool with no upper bound, so that a task never waits for a user's callback to return."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = 0
        self._lock = threading.Lock()

    def run(self, task: Callable[[], None]) -> None:
        with self._lock:
            start = self._idle == 0
            self._idle -= not start
        if start:
            threading.Thread(target=self._work, name="gradwire-sender", daemon=True).start()
        self._tasks.put(task)

    def _work(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._idle:  # else a task is on its way, and counts on this thread
                        self._idle -= 1
                        return
            else:
                with self._lock:
                    self._idle += 1


class Watchdog:
    """Ends each call at its own deadline, wherever it is: queued, or packed with more patient ones."""

    def __init__(self, link: Link, workers: Workers) -> None:
        self._link = link
        self._workers = workers
        self._calls: set[Call] = set()
        self._wake_at = math.inf  # infinite while no thread watches
        # Held as the lock itself: a Ctrl-C inside Condition.__enter__ would leave it locked.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def watch(self, call: Call) -> None:
        deadline = call.deadline if self._link.answered else call.clock.deadline(False)
        with self._lock:
            self._calls.add(call)
            if deadline < self._wake_at:
                if self._wake_at == math.inf:
                    self._workers.run(self._watch)
                self._wake_at = deadline
                self._changed.notify()

    def forget(self, call: Call) -> None:
        self._calls.discard(call)  # needs no lock, as the set is only ever read through a copy

    def calls(self) -> list[Call]:
        return list(self._calls.copy())

    def _watch(self) -> None:
        while True:
            with self._lock:
                self._changed.wait(min(max(self._wake_at - time.monotonic(), _SCAN_PAUSE), _IDLE_SECONDS))
                now, answered = time.monotonic(), self._link.answered
                due = [call for call in self.calls() if call.clock.deadline(answered) <= now]
                self._calls.difference_update(due)
                self._wake_at = min((call.clock.deadline(answered) for call in self.calls()), default=math.inf)
                finished = self._wake_at == math.inf
            if due:
                self._workers.run(functools.partial(self._expire, due))
            if finished:
                return

    def _expire(self, calls: list[Call]) -> None:
        settle(self._link.expire(calls))
