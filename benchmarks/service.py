"""Time the gradwire service beside the one that a user would write, over loopback, on the CPU.

Each server is a process of its own, started afresh for each scenario, and gradwire's has its metrics on.
Everything is float32, results are checked, and each figure is the median of interleaved rounds.
"""

import argparse
import asyncio
import collections
import functools
import itertools
import json
import math
import multiprocessing
import statistics
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

import gradwire
from gradwire_server import host
from rounds import ROUNDS, blas_in_use, interleave
from sides import CLIENTS, Side, started

CLIENT_PROCESSES = 16


class Figure(NamedTuple):
    name: str
    unit: str
    gradwire: float
    other: float
    against: str = "baseline"
    at_least: float | None = None  # targets for gradwire / other
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.gradwire / self.other

    @property
    def met(self) -> bool:
        return (self.at_least or 0) <= self.ratio <= (self.at_most or math.inf)

    def __str__(self) -> str:
        target = f">= {self.at_least}" if self.at_least else f"<= {self.at_most}" if self.at_most else ""
        verdict = target and f"target {target}: {'met' if self.met else 'MISSED'}"
        ours, theirs = (f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (self.gradwire, self.other))
        return (
            f"{f'{self.name}, {self.unit}':<58}{ours:>9}{theirs:>9} {self.against:<16}{self.ratio:7.2f}x  {verdict}"
        ).rstrip()


class Inverse:
    """One inverse_grad call, and its answer."""

    def __init__(self, n: int, seed: int = 0) -> None:
        self.y, self.g = np.random.default_rng(seed).standard_normal((2, n, n), np.float32)
        self.right = self.local()

    def local(self) -> np.ndarray:
        return -self.y.T @ self.g @ self.y.T

    def remote(self, side: Side) -> float:
        """Seconds for one blocking call."""
        start = time.perf_counter()
        dx = side.client.inverse_grad(self.y, self.g)
        seconds = time.perf_counter() - start
        self.check(dx)
        return seconds

    def check(self, dx: np.ndarray) -> None:
        if not np.abs(dx - self.right).max() <= 1e-4 * np.abs(self.right).max():
            raise SystemExit("a result is wrong")


def both(sides: list[Side], measure: Callable[[Side], float], rounds: int) -> list[float]:
    """The median for each side, after a round that is not timed."""
    for side in sides:
        measure(side)
    return list(interleave({side.name: functools.partial(measure, side) for side in sides}, rounds).values())


def calls_per_second(side: Side, in_flight: int, seconds: float = 1.0) -> float:
    """Start a new call as each one ends. One result in eleven is kept, and checked once the clock has stopped."""
    problems, window, kept = [Inverse(32, seed) for seed in range(7)], collections.deque(), []
    calls, start = 0, time.perf_counter()
    while calls < 2 * in_flight or time.perf_counter() - start < seconds:
        if len(window) == in_flight:
            dx = window.popleft().result()
            if calls % 11 == 0:
                kept.append((problems[(calls - in_flight) % 7], dx))
        problem = problems[calls % 7]
        window.append(side.client.inverse_grad.future(problem.y, problem.g))
        calls += 1
    for future in window:
        future.result()
    seconds = time.perf_counter() - start
    for problem, dx in kept:
        problem.check(dx)
    return calls / seconds


def throughput(sides: list[Side], rounds: int) -> Iterator[Figure]:
    rates = both(sides, lambda side: calls_per_second(side, 256), rounds)
    yield Figure("32x32, 256 in flight", "calls/s", *rates, at_least=8)


class Sample:
    """Counts results from any thread, and keeps one in eleven to check once the clock has stopped."""

    def __init__(self) -> None:
        self.problem, self.start = Inverse(32), time.perf_counter()
        self._count, self._kept = itertools.count(), []

    def add(self, dx: np.ndarray) -> None:
        if next(self._count) % 11 == 0:
            self._kept.append(dx)

    def checked_rate(self) -> float:
        rate = next(self._count) / (time.perf_counter() - self.start)
        for dx in self._kept:
            self.problem.check(dx)
        return rate


def by_callbacks(side: Side, in_flight: int) -> float:
    """Each call's callback starts the next."""
    sample, ended = Sample(), threading.Semaphore(0)
    problem, start = sample.problem, sample.start

    def start_next(last: Future | None = None) -> None:
        if last:
            sample.add(last.result())
        if time.perf_counter() - start < 1:
            side.client.inverse_grad.future(problem.y, problem.g).add_done_callback(start_next)
        else:
            ended.release()

    for _ in range(in_flight):
        start_next()
    for _ in range(in_flight):
        ended.acquire()
    return sample.checked_rate()


def by_tasks(side: Side, in_flight: int) -> float:
    """Each task of an event loop awaits one call after another."""
    sample = Sample()
    problem, start = sample.problem, sample.start

    async def task() -> None:
        while time.perf_counter() - start < 1:
            sample.add(await side.client.inverse_grad.aio(problem.y, problem.g))

    async def tasks() -> None:
        await asyncio.gather(*[task() for _ in range(in_flight)])

    asyncio.run(tasks())
    return sample.checked_rate()


def callbacks(sides: list[Side], rounds: int) -> Iterator[Figure]:
    rates = both(sides, lambda side: by_callbacks(side, 256), rounds)
    yield Figure("32x32, 256 in flight by callbacks", "calls/s", *rates, at_least=8)


def aio(sides: list[Side], rounds: int) -> Iterator[Figure]:
    rates = both(sides, lambda side: by_tasks(side, 256), rounds)
    yield Figure("32x32, 256 in flight by .aio", "calls/s", *rates, at_least=8)


def tenfold_concurrency(sides: list[Side], rounds: int) -> Iterator[Figure]:
    for side in sides:
        Inverse(32).remote(side)
    with sides[0].watching_memory() as ours, sides[1].watching_memory() as theirs:
        yield Figure(
            "32x32, 2560 in flight", "calls/s", *both(sides, lambda side: calls_per_second(side, 2560), rounds)
        )
        yield Figure("  server's peak memory growth", "MB", ours() / 1e6, theirs() / 1e6)


def lone_call(sides: list[Side], rounds: int) -> Iterator[Figure]:
    problem = Inverse(32)
    p50s = both(sides, lambda side: 1e6 * statistics.median(problem.remote(side) for _ in range(500)), rounds)
    yield Figure("32x32, a lone blocking call", "p50 µs", *p50s, at_most=1.1)


def large_matrix(sides: list[Side], rounds: int) -> Iterator[Figure]:
    def local(problem: Inverse) -> float:
        start = time.perf_counter()
        problem.local()
        return time.perf_counter() - start

    def milliseconds(once: Callable[[], float], repeats: int) -> float:
        time.sleep(0.15)  # until the last contestant's BLAS threads have stopped spinning
        return 1e3 * statistics.median(once() for _ in range(repeats))

    # 3240 squared is ten times 1024 squared.
    for n, repeats, target in (1024, 5, 1.3), (3240, 1, None):
        problem = Inverse(n)
        calls = {side.name: functools.partial(problem.remote, side) for side in sides}
        calls["local"] = functools.partial(local, problem)
        with sides[0].watching_memory() as ours, sides[1].watching_memory() as theirs:
            times = interleave({who: functools.partial(milliseconds, f, repeats) for who, f in calls.items()}, rounds)
        yield Figure(f"{n}x{n}", "ms", times["gradwire"], times["local"], "local NumPy", at_most=target)
        yield Figure(f"{n}x{n}", "ms", times["gradwire"], times["baseline"])
        yield Figure("  server's peak memory growth", "MB", ours() / 1e6, theirs() / 1e6)


def bulk(sides: list[Side], rounds: int, n: int = 8192) -> Iterator[Figure]:
    def seconds(side: Side) -> float:
        start = time.perf_counter()
        dx = side.client.fill_diagonal_grad(g)
        seconds = time.perf_counter() - start
        if not np.array_equal(dx, right):
            raise SystemExit("a result is wrong")
        return seconds

    g = np.random.default_rng(0).random((n, n), np.float32)
    right = g.copy()
    np.fill_diagonal(right, 0)
    headline = n == 8192
    with sides[0].watching_memory() as ours, sides[1].watching_memory() as theirs:
        times = interleave({side.name: functools.partial(seconds, side) for side in sides}, rounds)
    name, speeds = f"fill_diagonal_grad of {g.nbytes >> 20} MiB", [2 * g.nbytes / each / 1e6 for each in times.values()]
    yield Figure(name, "MB/s in and out", *speeds, at_least=5 if headline else None)
    growth = ("  server's peak memory growth", "MB", ours() / 1e6)
    yield Figure(*growth, 2 * g.nbytes / 1e6, "input and result", at_most=1.3 if headline else None)
    yield Figure(*growth, theirs() / 1e6)


def gigabyte(sides: list[Side], rounds: int) -> Iterator[Figure]:
    return bulk(sides, rounds, n=16384)


def small_beside_large(sides: list[Side], rounds: int) -> Iterator[Figure]:
    small, large = Inverse(32), Inverse(2048)

    def p99(side: Side) -> float:
        latencies = []
        with ThreadPoolExecutor(1) as background:
            stream = background.submit(lambda: [large.remote(side) for _ in range(4)])
            while not stream.done():
                latencies.append(small.remote(side))
                time.sleep(0.002)
        stream.result()
        return 1e3 * float(np.percentile(latencies, 99))

    turns = {side.name: functools.partial(p99, side) for side in sides}
    times = interleave(turns | {"large": lambda: 1e3 * large.remote(sides[0])}, rounds)
    figure = ("32x32 under a stream of 2048x2048", "p99 ms", times["gradwire"])
    yield Figure(*figure, times["large"], "one large call", at_most=0.1)
    yield Figure(*figure, times["baseline"])


def new_shapes(sides: list[Side], rounds: int) -> Iterator[Figure]:
    """Each call of the stream has a shape that the server has never seen, and so must compile."""
    small, lengths, rng = Inverse(32), itertools.count(17), np.random.default_rng(0)
    waits: list[float] = []

    def stream(client: gradwire.Client) -> None:
        for n in itertools.islice(lengths, 40):
            x, start = rng.standard_normal((8, n), np.float32), time.perf_counter()
            dx = client.reduce_grad("logsumexp", x, np.ones(8, np.float32), axis=1)
            waits.append(time.perf_counter() - start)
            if not np.allclose(dx, np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-4):
                raise SystemExit("a result is wrong")

    def p99(beside_stream: bool) -> float:
        latencies = []
        with gradwire.Client(sides[0].address) as other, ThreadPoolExecutor(1) as background:
            busy = background.submit(stream, other) if beside_stream else background.submit(time.sleep, 0.5)
            while not busy.done():
                latencies.append(small.remote(sides[0]))
                time.sleep(0.002)
        busy.result()
        return 1e3 * float(np.percentile(latencies, 99))

    small.remote(sides[0])
    times = interleave({"beside": lambda: p99(True), "alone": lambda: p99(False)}, rounds)
    yield Figure("32x32 under a stream of new shapes", "p99 ms", times["beside"], times["alone"], "alone")
    yield Figure("  a call of that stream", "ms", 1e3 * statistics.median(waits), 1e3 * max(waits), "the slowest")


def short_beside_long(sides: list[Side], rounds: int) -> Iterator[Figure]:
    """The long loss has far more work than a round lasts, and uses every core."""
    client, rng = sides[0].client, np.random.default_rng(0)
    step = client.grad(lambda x: np.sum(np.exp(-((x[:, None] - x) ** 2))), retrace=False)

    def milliseconds(x: np.ndarray, beside: np.ndarray | None) -> float:
        long = None if beside is None else step.future(beside)
        time.sleep(0.2)
        seconds = statistics.median(timeit.repeat(lambda: step(x), number=1, repeat=3))
        if long and not long.cancel():
            raise SystemExit(f"the long loss ended too soon: {long.exception()}")
        return 1e3 * seconds

    many = rng.random(400_000, np.float32)
    for points in 3000, 30_000:
        step(x := many[:points])
        turns = {"beside": functools.partial(milliseconds, x, many), "alone": functools.partial(milliseconds, x, None)}
        times = interleave(turns, rounds).values()
        yield Figure(f"all pairs of {points:,} beside those of 400,000", "ms", *times, "alone", at_most=3)


def one_call_at_a_time(name: str, address: str) -> float:
    """In a client process: calls per second, over a second that all the processes share."""
    side, problem = Side(name, address, 0, client_for(name, address)), Inverse(32)
    problem.remote(side)
    BARRIER.wait()
    calls, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < 1:
        problem.remote(side)
        calls += 1
    return calls / seconds


@functools.cache
def client_for(name: str, address: str) -> object:
    return CLIENTS[name](address)


def share_barrier(barrier: threading.Barrier) -> None:
    global BARRIER
    BARRIER = barrier


def many_processes(sides: list[Side], rounds: int) -> Iterator[Figure]:
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(CLIENT_PROCESSES, share_barrier, [spawn.Barrier(CLIENT_PROCESSES)]) as pool:
        rates = both(sides, lambda s: sum(pool.starmap(one_call_at_a_time, [s[:2]] * CLIENT_PROCESSES, 1)), rounds)
    yield Figure(f"32x32, {CLIENT_PROCESSES} processes with one call each", "calls/s", *rates, at_least=1)


SCENARIOS = {
    each.__name__: each
    for each in (
        throughput,
        callbacks,
        aio,
        lone_call,
        large_matrix,
        bulk,
        small_beside_large,
        new_shapes,
        short_beside_long,
        many_processes,
        tenfold_concurrency,
        gigabyte,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=list(SCENARIOS), metavar="SCENARIO")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.epilog = f"Scenarios: {', '.join(SCENARIOS)}. The last takes 16 GB of memory, most of it the baseline's."
    options = parser.parse_args()

    print(f"{host.processor_name()}, {host.usable_cores()} cores; {options.rounds} rounds\n{blas_in_use()}\n")
    print(f"{'gradwire':>67}{'against':>9}")
    figures = []
    for scenario in options.only:
        with started("gradwire", "--metrics-listen", "127.0.0.1:0") as ours, started("baseline") as theirs:
            for figure in SCENARIOS[scenario]([ours, theirs], options.rounds):
                print(figure, flush=True)
                figures.append(figure)
    if options.json:
        options.json.write_text(json.dumps([each._asdict() | {"ratio": each.ratio} for each in figures], indent=2))


if __name__ == "__main__":
    main()
