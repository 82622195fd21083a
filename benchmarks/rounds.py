"""How every benchmark takes its figures: contestants by turns, and the median of the rounds."""

import ctypes
import platform
import statistics
import time
from collections.abc import Callable, Mapping

from threadpoolctl import threadpool_info

ROUNDS = 9
ROUND_SECONDS = 0.03  # a round repeats a short call for about this long


def interleave(contestants: Mapping[str, Callable[[], float | None]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each round starts one contestant further on, so that none always follows the same other.

    A contestant that has dropped out returns None, and is judged by the rounds that it finished, if there are any.
    """
    names = list(contestants)
    figures: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            if (figure := contestants[name]()) is not None:
                figures[name].append(figure)
    return {name: statistics.median(values) for name, values in figures.items() if values}


def seconds_per_call(run: Callable[[], object], pause: float) -> float:
    """One round. The pause lets the last contestant's threads stop spinning."""
    time.sleep(pause)
    start = time.perf_counter()
    run()  # wakes the library's threads, and counts only if it fills the round by itself
    if (seconds := time.perf_counter() - start) > 3 * ROUND_SECONDS:
        return seconds
    calls, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < ROUND_SECONDS:
        run()
        calls += 1
    return seconds / calls


def never_return_memory() -> None:
    """Have glibc keep all freed memory in one heap. Otherwise page faults, not kernels, decide the race."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, arena_max = -1, -4, -8
        for option, value in (trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1):
            ctypes.CDLL(None).mallopt(option, value)


def blas_in_use() -> str:
    """For a report's heading. OPENBLAS_CORETYPE can choose kernels of half the speed, which moves many ratios."""
    libraries = [each for each in threadpool_info() if each["user_api"] == "blas"]
    names = {f"{each['internal_api']} {each.get('architecture', '')}".strip() for each in libraries}
    return f"BLAS: {', '.join(sorted(names)) or 'unknown'}"
