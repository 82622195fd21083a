"""Ways to cut work up for the pool. Each turns NumPy's warnings off, since that setting belongs to a thread."""

import heapq
import itertools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from gradwire_proto.dtypes import Array
from gradwire_server.backends.cpu.pool import Pool

# A piece of a batch has at most this many elements, or is one matrix. That bounds temporaries and keeps them in cache.
PIECE = 1 << 16
# Less work than this does not repay waking another thread.
MIN_FLOPS = 1 << 22
# The side of the blocks that a large matrix is cut into.
BLOCK = 128

_Part = TypeVar("_Part")


def each(pool: Pool, parts: Sequence[_Part], task: Callable[[_Part], object]) -> None:
    """Call task(part) for every part. The calls start in order."""

    def run(index: int, _: int) -> None:
        with np.errstate(all="ignore"):
            task(parts[index])

    if parts:
        pool.split(len(parts), 1, run)


def in_pieces(pool: Pool, task: Callable[..., object], *stacks: Array, elements: int, flops: int) -> None:
    """Call the task on matching pieces of the stacks, given the elements and the flops of one item."""
    count = len(stacks[0])
    step = min(max(1, PIECE // elements), -(-count // useful_threads(pool, count * flops)))
    if count <= step:
        with np.errstate(all="ignore"):
            task(*stacks)
        return

    def run(start: int, stop: int) -> None:
        with np.errstate(all="ignore"):
            task(*[stack[start:stop] for stack in stacks])

    pool.split(count, step, run)


def useful_threads(pool: Pool, flops: int) -> int:
    return max(1, min(pool.threads, flops // MIN_FLOPS))


def blocks(size: int, step: int = BLOCK) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def transposed(block: Array) -> Array:
    """The copy is compact, so that reading it across stays in cache."""
    return block.copy().T


def shares(start: int, stop: int, count: int) -> list[slice]:
    """Cut a range into at most `count` slices of nearly equal length, none of them empty."""
    edges = [start + (stop - start) * index // count for index in range(count + 1)]
    return [slice(first, last) for first, last in itertools.pairwise(edges) if first < last]


def weighted_shares(costs: Array, count: int) -> list[slice]:
    """Cut the indices of `costs` into at most `count` slices of nearly equal cost, none of them empty."""
    if not len(costs):
        return []
    totals = np.cumsum(costs, dtype=np.float64)
    edges = [0, *np.searchsorted(totals, totals[-1] * np.arange(1, count) / count).tolist(), len(costs)]
    return [slice(first, last) for first, last in itertools.pairwise(edges) if first < last]


class TaskGraph:
    """Tasks that give the same result as if they ran in the order they were added, but run as soon as they can.

    A task names the resources that it reads and writes, and waits only for the last tasks to write them. So a task
    that writes a resource must already follow those that read it. An idle thread takes the earliest task that is ready.
    """

    def __init__(self) -> None:
        self._tasks: list[Callable[[], object]] = []
        self._waits_for: list[int] = []
        self._followers: list[list[int]] = []
        self._writers: dict[Hashable, int] = {}
        self._ready: list[int] = []
        self._unfinished = 0
        self._changed = threading.Condition()

    def add(self, task: Callable[[], object], *, reads: Iterable[Hashable] = (), writes: Sequence[Hashable]) -> None:
        index = len(self._tasks)
        earlier = {self._writers[resource] for resource in (*reads, *writes) if resource in self._writers}
        for other in earlier:
            self._followers[other].append(index)
        if not earlier:
            self._ready.append(index)
        self._writers.update(dict.fromkeys(writes, index))
        self._tasks.append(task)
        self._waits_for.append(len(earlier))
        self._followers.append([])
        self._unfinished += 1

    def run(self, pool: Pool, threads: int) -> None:
        each(pool, range(threads), self._work)

    def _work(self, _: int) -> None:
        try:
            while (index := self._take()) is not None:
                self._tasks[index]()
                self._finish(index)
        finally:
            # If a task failed, as it may when memory runs out, the other threads must not wait for it.
            with self._changed:
                self._unfinished = 0
                self._changed.notify_all()

    def _take(self) -> int | None:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._unfinished <= 0)
            return heapq.heappop(self._ready) if self._unfinished > 0 else None

    def _finish(self, index: int) -> None:
        with self._changed:
            self._unfinished -= 1
            for follower in self._followers[index]:
                self._waits_for[follower] -= 1
                if not self._waits_for[follower]:
                    heapq.heappush(self._ready, follower)
            self._changed.notify(max(0, len(self._ready) - 1))  # this thread takes one itself
