"""Queues of jobs by signature and client, from which a worker takes one batch at a time.

There is no timer. A batch is whatever has queued up while the worker was busy, so a lone call never
waits, and batches grow with the load.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable

from gradwire_server.backends.base import MAX_BATCH_BYTES
from gradwire_server.engine.job import Job, Part

# How many programs of one lane may run at once, and how many of those may be one client's.
_MAX_PROGRAMS, _MAX_PROGRAMS_PER_CLIENT = 8, 2


class Batcher:
    """A batch is either whole jobs with one signature, or a single part of a job that is too large."""

    def __init__(self, max_work: float) -> None:
        self._max_work = max_work
        self._queues: dict[Hashable, dict[str, deque[Part]]] = {}  # by client
        # Clients take turns, and so do each one's signatures. A flood delays another client by one batch at most.
        self._turns: OrderedDict[str, OrderedDict[Hashable, None]] = OrderedDict()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting = 0
        self._closed = False

    def put(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            signature, client, queue = None, "", deque[Part]()
            for job in jobs:
                if job.signature is not signature or job.client != client:
                    signature, client = job.signature, job.client
                    queue = self._queue(signature, client)
                queue.append(Part(job, 0, job.layout.count))
            self._wake()

    def take(self, *, wait: bool) -> list[Part]:
        """The next batch. It is empty if there is none, and either `wait` is false or this is closed."""
        with self._lock:
            while (turn := self._next_turn()) is None and wait and (self._queues or not self._closed):
                self._waiting += 1
                self._changed.wait()
                self._waiting -= 1
            if turn is None:
                return []
            client, signature = turn
            self._turns.move_to_end(client)
            self._turns[client].move_to_end(signature)
            batch = self._fill(signature, client)
            self._taken(batch[0].job)
            return batch

    def done(self, first: Job) -> None:
        """Says that the batch which starts with this job no longer needs its worker."""

    def _next_turn(self) -> tuple[str, Hashable] | None:
        for client, signatures in self._turns.items():
            return client, next(iter(signatures))
        return None

    def _taken(self, first: Job) -> None:
        """Notes the first job of a batch that is about to run."""

    def _wake(self) -> None:
        if self._waiting:
            self._changed.notify()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _queue(self, signature: Hashable, client: str) -> deque[Part]:
        queues = self._queues.setdefault(signature, {})
        if client not in queues:
            queues[client] = deque()
            self._turns.setdefault(client, OrderedDict())[signature] = None
        return queues[client]

    def _fill(self, signature: Hashable, client: str) -> list[Part]:
        """The client's next jobs, and then whatever fits of other clients'."""
        queues = self._queues[signature]
        first = queues[client].popleft()
        job = first.job
        by_bytes = MAX_BATCH_BYTES / job.layout.item_bytes
        by_work = self._max_work * job.layout.count / max(1, job.plan.work)
        room = max(1, int(min(by_bytes, by_work, job.max_items)))
        if first.items > room and not job.done:
            first, rest = first.cut(room)
            queues[client].append(rest)
        batch = [first]
        room = room - first.items if first.items == job.layout.count else 0
        for owner in dict.fromkeys([client, *queues]):
            queue = queues[owner]
            # A queued part that starts at 0 is a whole job.
            while queue and queue[0].start == 0 and queue[0].stop <= room:
                room -= queue[0].stop
                batch.append(queue.popleft())
            if not queue:
                del queues[owner], self._turns[owner][signature]
                if not self._turns[owner]:
                    del self._turns[owner]
        if not queues:
            del self._queues[signature]
        return batch


class ProgramBatcher(Batcher):
    """For several workers, so that no loss waits for a longer one to end. The operating system has them take turns.

    A call still waits for others of its own program, since those take as long as it does, and may share its launch.
    """

    def __init__(self, max_work: float, add_worker: Callable[[], None]) -> None:
        super().__init__(max_work)
        self._add_worker = add_worker
        self._workers = 0
        self._running: list[Job] = []  # the first of each batch

    def done(self, first: Job) -> None:
        with self._lock:
            self._running.remove(first)
            if self._closed:
                self._changed.notify_all()

    def _next_turn(self) -> tuple[str, Hashable] | None:
        for client, signatures in self._turns.items():
            if sum(job.client == client for job in self._running) < _MAX_PROGRAMS_PER_CLIENT:
                busy = [job.signature for job in self._running if job.client == client or job.max_items > 1]
                for signature in signatures:
                    if signature not in busy:
                        return client, signature
        return None

    def _taken(self, first: Job) -> None:
        self._running.append(first)
        self._wake()

    def _wake(self) -> None:
        if self._next_turn() is None:
            return
        if self._workers > len(self._running):
            self._changed.notify()
        elif self._workers < _MAX_PROGRAMS:
            self._workers += 1
            self._add_worker()
