"""The client's background threads. They start on demand and end when idle, and never hold up an exit."""

import _thread
import functools
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from gradwire._calls.future import CallFuture, settle
from gradwire._transport.link import Link

_IDLE_SECONDS = 2.0
_SCAN_PAUSE = 0.005

_Result = TypeVar("_Result")


def on_main_thread() -> bool:
    """Only there does a Ctrl-C raise an exception, which inside gRPC could leave a lock held for good."""
    return threading.get_ident() == threading.main_thread().ident


def run_off_main_thread(task: Callable[[], _Result]) -> _Result:
    """Runs a task that calls gRPC where no Ctrl-C can reach it. A Ctrl-C ends only the wait."""
    if not on_main_thread():
        return task()
    outcome: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((task(), None))
        except Exception as error:
            outcome.put((None, error))

    try:
        _thread.start_new_thread(run, ())
    except RuntimeError:  # the interpreter is ending
        return task()
    result, error = outcome.get()
    if error:
        raise error
    return result  # type: ignore[no-any-return]


def start_thread(target: Callable[[], None]) -> None:
    """`Thread.start` waits on a condition, and a Ctrl-C there could strand the new thread."""
    _thread.start_new_thread(threading.Thread(target=target, name="gradwire-sender", daemon=True).start, ())


class ThreadSlot:
    """Room for one thread. Unlike a lock that a Ctrl-C has left held, it never shuts out the thread that has it."""

    def __init__(self) -> None:
        self._entries: dict[str, int] = {}  # a dict, since its `setdefault` is atomic

    def try_acquire(self) -> bool:
        thread = threading.get_ident()
        return self._entries.setdefault("owner", thread) == thread

    def release(self) -> None:
        """It does nothing if this thread does not have the slot."""
        if self._entries.get("owner") == threading.get_ident():
            self._entries.pop("owner", None)  # a call from a signal's handler may have released it just now

    def is_taken_by_another(self) -> bool:
        return self._entries.get("owner") not in (None, threading.get_ident())


class Workers:
    """A thread pool with no upper bound, so that a task never waits for a user's callback to return."""

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._idle = 0
        self._lock = threading.Lock()

    def run(self, task: Callable[[], None]) -> None:
        with self._lock:
            needs_thread = self._idle == 0
            if not needs_thread:
                self._idle -= 1
        if needs_thread:
            start_thread(self._work)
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
    """Ends each call at its own deadline, wherever it is: queued, or packed with calls whose deadlines are later."""

    def __init__(self, link: Link, workers: Workers) -> None:
        self._link = link
        self._workers = workers
        self._calls: set[CallFuture] = set()
        self.forget = self._calls.discard  # needs no lock, as the set is only ever read through a copy
        self._wake_at = math.inf  # infinite while no thread watches
        # Held as the lock itself: a Ctrl-C inside Condition.__enter__ would leave it locked.
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def watch(self, call: CallFuture) -> None:
        deadline = call.deadline if self._link.answered else call.clock.deadline(False)
        self._calls.add(call)
        if deadline >= self._wake_at:
            return
        with self._lock:
            if deadline < self._wake_at:
                if self._wake_at == math.inf:
                    self._workers.run(self._watch)
                self._wake_at = deadline
                self._changed.notify()

    def calls(self) -> list[CallFuture]:
        return list(self._calls.copy())

    def _watch(self) -> None:
        while True:
            with self._lock:
                self._changed.wait(min(max(self._wake_at - time.monotonic(), _SCAN_PAUSE), _IDLE_SECONDS))
                self._wake_at = math.inf  # so that a call which comes too late for this scan waits for the lock
                now, answered = time.monotonic(), self._link.answered
                due = [call for call in self.calls() if call.clock.deadline(answered) <= now]
                self._calls.difference_update(due)
                self._wake_at = min((call.clock.deadline(answered) for call in self.calls()), default=math.inf)
                finished = self._wake_at == math.inf
            if due:
                self._workers.run(functools.partial(self._expire, due))
            if finished:
                return

    def _expire(self, calls: list[CallFuture]) -> None:
        settle(self._link.expire(calls))
