"""One process's share of the load."""

import bisect
import contextlib
import dataclasses
import itertools
import math
import queue
import random
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from gradwire._calls.future import CallFuture
from gradwire._calls.request import Request
from gradwire._cli.load.tally import Sample, Split, Step, Tally
from gradwire._client import Client

# Asking the server for a call's timing costs a little on both sides, so only some calls do.
_TIMING_INTERVAL = 0.001
_SAMPLES_PER_WORKLOAD = 32
_SAMPLE_BYTES = 64 << 20
# An open loop that the server cannot keep up with would otherwise queue until memory ran out.
_MAX_BACKLOG_BYTES = 1 << 30
_CALL_OVERHEAD_BYTES = 8 << 10
_TICK = 0.1


class Traffic(NamedTuple):
    requests: Sequence[Sequence[Request]]  # for each workload, its variants
    weights: Sequence[float]


class Window(NamedTuple):
    """When to measure, by time.monotonic, which all processes share. The load starts at once."""

    start: float
    end: float


class _Sent(NamedTuple):
    workload: int
    variant: int
    due: float
    nbytes: int


class Generator:
    def __init__(self, client: Client, traffic: Traffic, step: Step, window: Window) -> None:
        self._client = client
        self._traffic = traffic
        self._cumulative_weights = list(itertools.accumulate(traffic.weights))
        self._step = step
        self._window = window
        self._random = random.Random()
        self._ended: queue.SimpleQueue[tuple[_Sent, CallFuture, float]] = queue.SimpleQueue()
        self._in_flight: set[CallFuture] = set()
        self._backlog_bytes = 0
        self._next_timed = 0.0
        self._succeeded = [0] * len(traffic.requests)
        self._samples: list[list[Sample]] = [[] for _ in traffic.requests]
        self._tally = Tally()

    def run(self, keep_going: Callable[[Tally], bool]) -> Tally:
        """Load the server until the window ends, and wait for the last calls. `keep_going` may cut both short."""
        began, cpu_began = time.monotonic(), time.process_time()
        now = next_tick = began
        due = began + self._random.expovariate(self._step.rate) if self._step.rate else math.inf
        while now < self._window.end or self._in_flight or due < self._window.end:
            if now >= next_tick:
                if not keep_going(self._tally):
                    break
                next_tick = now + _TICK
            if self._step.rate and due <= now:
                # Timed from when it was due, so that a stall counts against every call that it delays.
                self._send(due)
                due += self._random.expovariate(self._step.rate)
                due = due if due < self._window.end else math.inf
            elif len(self._in_flight) < (self._step.concurrency or 0) and now < self._window.end:
                self._send(now)
            with contextlib.suppress(queue.Empty):
                wanting = len(self._in_flight) < (self._step.concurrency or 0) and now < self._window.end
                self._record(*self._ended.get(timeout=0 if wanting else max(0, min(due, next_tick) - now)))
            now = time.monotonic()

        tally = self._tally
        tally.seconds = max(0.0, min(now, self._window.end) - self._window.start)
        tally.busy = (time.process_time() - cpu_began) / max(now - began, _TICK)
        tally.samples = list(itertools.chain(*self._samples))
        tally.unfinished = len(self._in_flight)
        for call in self._in_flight:
            call.cancel()
        return tally

    def _send(self, due: float) -> None:
        if self._step.rate and self._backlog_bytes > _MAX_BACKLOG_BYTES:
            if due >= self._window.start:
                self._tally.note_error("Dropped", "not sent, since 1 GiB of calls was waiting for the server")
            return
        workload = bisect.bisect(self._cumulative_weights, self._random.random() * self._cumulative_weights[-1])
        variants = self._traffic.requests[workload]
        request = variants[variant := int(self._random.random() * len(variants))]
        if due >= self._next_timed:
            request, self._next_timed = dataclasses.replace(request, timed=True), due + _TIMING_INTERVAL
        call = self._client._submit(request)
        self._in_flight.add(call)
        nbytes = call.plan.input_bytes - sum([held._nbytes for held in request.held.values()]) + _CALL_OVERHEAD_BYTES
        self._backlog_bytes += nbytes
        sent, ended = _Sent(workload, variant, due, nbytes), self._ended
        call.add_done_callback(lambda done: ended.put((sent, cast(CallFuture, done), time.monotonic())))

    def _record(self, sent: _Sent, call: CallFuture, ended: float) -> None:
        self._in_flight.remove(call)
        self._backlog_bytes -= sent.nbytes
        tally, error = self._tally, call.exception()
        tally.completed += error is None and self._window.start <= ended < self._window.end
        if sent.due < self._window.start:
            return
        if error is not None:
            tally.note_error(type(error).__name__, str(error))
            return
        tally.latencies.append(latency := ended - sent.due)
        if (timing := call.timing) is not None:
            queued, computed = timing.queue_seconds, timing.compute_seconds
            tally.splits.append(Split(queued, computed, latency - queued - computed, timing.batch_calls))
        self._sample(sent, call)

    def _sample(self, sent: _Sent, call: CallFuture) -> None:
        """Keep a uniform sample of each workload's results, to be checked when the clock has stopped."""
        room = max(1, min(_SAMPLES_PER_WORKLOAD, _SAMPLE_BYTES // call.plan.result_bytes))
        kept = self._samples[sent.workload]
        self._succeeded[sent.workload] += 1
        place = len(kept) if len(kept) < room else int(self._random.random() * self._succeeded[sent.workload])
        if place < room:
            kept[place : place + 1] = [Sample(sent.workload, sent.variant, call.result())]
