"""Queues of jobs by signature and client, from which a worker takes one batch at a time.

There is no timer. A batch is whatever has queued up while the worker was busy, so a lone call never
waits, and batches grow with the load.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterable

from gradwire_server.backends.base import MAX_BATCH_BYTES
from gradwire_server.job import Job, Part


class Batcher:
    """A batch is either whole jobs with one signature, or a single part of a job that is too large."""

    def __init__(self, max_work: float) -> None:
        self._max_work = max_work
        self._queues: dict[Hashable, dict[str, deque[Part]]] = {}  # by client
        # Clients take turns, and so do each one's signatures. A flood delays another client by one batch at most.
        self._turns: OrderedDict[str, OrderedDict[Hashable, None]] = OrderedDict()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting = False
        self._closed = False

    def put(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            signature, client, queue = None, "", deque[Part]()
            for job in jobs:
                if job.signature is not signature or job.client != client:
                    signature, client = job.signature, job.client
                    queue = self._queue(signature, client)
                queue.append(Part(job, 0, job.layout.count))
            if self._waiting:
                self._changed.notify()

    def take(self, *, wait: bool) -> list[Part]:
        """The next batch. It is empty if nothing is queued, and either `wait` is false or this is closed."""
        with self._lock:
            while wait and not self._queues and not self._closed:
                self._waiting = True
                self._changed.wait()
                self._waiting = False
            if not self._queues:
                return []
            client, signatures = next(iter(self._turns.items()))
            signature = next(iter(signatures))
            self._turns.move_to_end(client)
            signatures.move_to_end(signature)
            return self._fill(signature, client)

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
