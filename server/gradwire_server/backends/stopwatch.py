"""The time that each launch of one run takes, by the steps of the graph that it computes."""

import contextlib
import ctypes
import time
from collections import defaultdict
from collections.abc import Iterator

from gradwire_server.compiler.executable import KernelLaunch, LibraryCall


class Stopwatch:
    def __init__(self) -> None:
        self.setup_seconds = 0.0
        self._counters: dict[tuple[tuple[int, ...], int], ctypes.c_int64] = defaultdict(ctypes.c_int64)

    def counter(self, launch: KernelLaunch | LibraryCall, threads: int = 1) -> ctypes.c_int64:
        """Nanoseconds, to which so many threads add at once, perhaps from native code."""
        return self._counters[launch.origins, threads]

    @contextlib.contextmanager
    def timing(self, launch: KernelLaunch | LibraryCall) -> Iterator[None]:
        start = time.perf_counter_ns()
        yield
        self.counter(launch).value += time.perf_counter_ns() - start

    def costliest(self, count: int) -> list[tuple[tuple[int, ...], float]]:
        seconds = [(origins, ns.value / threads / 1e9) for (origins, threads), ns in self._counters.items() if ns.value]
        return sorted(seconds, key=lambda pair: -pair[1])[:count]
