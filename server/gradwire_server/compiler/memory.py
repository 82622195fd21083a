"""Lays values out in memory, and lets buffers that are never alive together share their place."""

import bisect
import functools
from collections import defaultdict

from gradwire_graph.checks import Shape
from gradwire_server.compiler.executable import Buffer, aligned
from gradwire_server.compiler.tasks import SHORT, Index

# Only so many gaps are tried for a buffer, so that planning takes time linear in the graph.
_GAPS_TRIED = 32


class Lifetimes:
    """When each buffer of one block is first and last used."""

    def __init__(self) -> None:
        self._spans: dict[Buffer, list[int]] = {}

    def use(self, buffer: Buffer, time: int) -> None:
        """Times must not decrease."""
        self._spans.setdefault(buffer, [time, time])[1] = time

    def assign_offsets(self) -> int:
        """Gives the size of the block."""
        ends: defaultdict[int, list[Buffer]] = defaultdict(list)
        for buffer, (_, last) in self._spans.items():
            ends[last].append(buffer)
        heap, now = _Heap(), 0
        for buffer, (first, _) in self._spans.items():
            for time in range(now, first):
                for dead in ends.pop(time, ()):
                    heap.free(dead.offset, aligned(dead.nbytes))
            now = first
            buffer.offset = heap.allocate(aligned(buffer.nbytes))
        return heap.size


class _Heap:
    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # the start and end of each, in order

    def allocate(self, nbytes: int) -> int:
        """From the smallest gap that fits, or else from the end."""
        gaps = self._gaps
        tried = range(max(0, len(gaps) - _GAPS_TRIED), len(gaps))
        fitting = [(gaps[i][1] - gaps[i][0], i) for i in tried if gaps[i][1] - gaps[i][0] >= nbytes]
        if not fitting:
            start = gaps.pop()[0] if gaps and gaps[-1][1] == self.size else self.size
            self.size = start + nbytes
            return start
        length, best = min(fitting)
        start, end = gaps[best]
        gaps[best : best + 1] = [(start + nbytes, end)] if length > nbytes else []
        return start

    def free(self, start: int, nbytes: int) -> None:
        gaps, end = self._gaps, start + nbytes
        first = last = bisect.bisect(gaps, (start, end))
        if first and gaps[first - 1][1] == start:
            first -= 1
            start = gaps[first][0]
        if last < len(gaps) and gaps[last][0] == end:
            end = gaps[last][1]
            last += 1
        gaps[first:last] = [(start, end)]


def layout(shape: Shape, extents: Shape, row_major: bool) -> Shape:
    """The strides of a value of this shape, of which `extents` are in memory at once."""
    order = sorted(range(len(shape)), key=lambda axis: not row_major and shape[axis] > SHORT)
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * extents[axis]
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def walk(shape: Shape, extents: Shape, row_major: bool, position: Index, loops: int) -> tuple[int, Shape]:
    """The element at which a view starts, and its stride in each loop."""
    first, steps = 0, [0] * loops
    for stride, (loop, start, step) in zip(layout(shape, extents, row_major), position, strict=True):
        first += start * stride
        if loop is not None:
            steps[loop] += step * stride
    return first, tuple(steps)
