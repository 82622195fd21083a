"""Queues of jobs by signature, from which a worker takes one batch at a time.

There is no timer. A batch is whatever has queued up while the worker was busy, so a lone call never
waits, and batches grow with the load.
"""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable

from gradwire_server.backends.base import MAX_BATCH_BYTES
from gradwire_server.job import Job, Part
from gradwire_server.ops.layout import Signature


class Batcher:
    """A batch is either whole jobs with one signature, or a single part of a job that is too large."""

    def __init__(self, max_work: float) -> None:
        self._max_work = max_work
        # Signatures take turns, so a flood of one shape delays another by one batch at most.
        self._queues: OrderedDict[Signature, deque[Part]] = OrderedDict()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting = False
        self._closed = False

    def put(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            for job in jobs:
                queue = self._queues.get(job.layout.signature)
                if queue is None:
                    queue = self._queues[job.layout.signature] = deque()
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
            signature, queue = self._queues.popitem(last=False)
            batch = self._fill(queue)
            if queue:
                self._queues[signature] = queue
            return batch

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _fill(self, queue: deque[Part]) -> list[Part]:
        first = queue.popleft()
        job = first.job
        room = max(
            1, int(min(MAX_BATCH_BYTES / job.layout.item_bytes, self._max_work * job.layout.count / job.plan.work))
        )
        if first.items > room and not job.done:
            first, rest = first.cut(room)
            queue.append(rest)
        batch = [first]
        if first.items == job.layout.count:
            room -= first.items
            # A queued part that starts at 0 is a whole job.
            while queue and queue[0].start == 0 and queue[0].stop <= room:
                room -= queue[0].stop
                batch.append(queue.popleft())
        return batch
