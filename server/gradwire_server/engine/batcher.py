"""Queues of jobs by signature and client, from which workers take one batch at a time.

There is no timer. A batch is whatever has queued up while its program was busy, so a lone call never waits, and
batches grow with the load.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable

from gradwire_server.engine.job import Job, Part

# How many batches of one lane may run at once, and how many of those may be one client's.
_MAX_RUNNING, _MAX_RUNNING_PER_CLIENT = 8, 2


class Batcher:
    """A batch is either whole jobs with one signature, or a single part of a job that is too large.

    It asks for more workers as it needs them, so that no program waits for a longer one to end. A call still waits for
    others of its own program, since those take as long as it does, and may share its launch.
    """

    def __init__(self, max_work: float, add_worker: Callable[[], None] | None = None) -> None:
        """Without `add_worker`, whoever puts jobs also takes them."""
        self._max_work, self._add_worker = max_work, add_worker
        self._queues: dict[Hashable, dict[str, deque[Part]]] = {}  # by signature, and then by client
        # Clients take turns, and so do each one's signatures. A flood delays another client by one batch at most.
        self._turns: OrderedDict[str, OrderedDict[Hashable, None]] = OrderedDict()
        self._running: list[Job] = []  # the first of each batch
        self._workers = 0
        self._closed = False
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)

    def put(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            batching, client, queue = None, "", deque[Part]()
            for job in jobs:
                if job.batching is not batching or job.client != client:
                    batching, client = job.batching, job.client
                    queue = self._queue(batching.signature, client)
                queue.append(Part(job, 0, job.items))
            self._wake()

    def take(self) -> list[Part]:
        """The next batch. A worker's thread waits for one, and gets none only once this is closed and empty."""
        with self._lock:
            while (turn := self._next_turn()) is None and self._add_worker and (self._queues or not self._closed):
                self._changed.wait()
            if turn is None:
                return []
            client, signature = turn
            self._turns.move_to_end(client)
            self._turns[client].move_to_end(signature)
            batch = self._fill(signature, client)
            self._running.append(batch[0].job)
            self._wake()
            return batch

    def done(self, batch: list[Part]) -> None:
        with self._lock:
            self._running.remove(batch[0].job)
            if self._closed:
                self._changed.notify_all()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _next_turn(self) -> tuple[str, Hashable] | None:
        for client, signatures in self._turns.items():
            if not self._running:
                return client, next(iter(signatures))
            if sum(job.client == client for job in self._running) < _MAX_RUNNING_PER_CLIENT:
                busy = [
                    job.batching.signature
                    for job in self._running
                    if job.client == client or job.batching.max_items > 1
                ]
                for signature in signatures:
                    if signature not in busy:
                        return client, signature
        return None

    def _wake(self) -> None:
        if self._add_worker is None or self._next_turn() is None:
            return
        if self._workers > len(self._running):
            self._changed.notify()
        elif self._workers < _MAX_RUNNING:
            self._workers += 1
            self._add_worker()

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
        room = max(1, int(min(job.batching.max_items, self._max_work * job.items / max(1, job.plan.work))))
        if first.items > room and not job.done:
            first, rest = first.cut(room)
            queues[client].append(rest)
        batch = [first]
        room = room - first.items if first.items == job.items else 0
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
