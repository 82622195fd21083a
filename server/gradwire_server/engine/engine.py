"""Runs jobs on a back end, in batches, and keeps each job's failure to itself."""

import bisect
import copy
import functools
import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_graph.loss import in_program
from gradwire_proto import errors
from gradwire_proto.dtypes import Array, Contents
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import (
    DEFAULT_CODE_CACHE_BYTES,
    Backend,
    DeviceLostError,
    Launch,
    ProgramRun,
    Wait,
    new_stacks,
)
from gradwire_server.engine.batched_programs import BatchedPrograms
from gradwire_server.engine.batcher import Batcher, ProgramBatcher
from gradwire_server.engine.job import Job, LoadedPlan, Part, last_seconds
from gradwire_server.ops import explain

_log = logging.getLogger(__name__)

# Jobs go to a lane by their work, and each lane has its own workers, so a short call never queues behind
# a far longer one. On one core these limits are about half a millisecond, 30 ms and 2 s.
_LANE_LIMITS = (2.0**24, 2.0**30, 2.0**36, math.inf)
# A batch may take as long as this many of its lane's longest jobs.
_JOBS_PER_BATCH = 32
# More than this, however trivial, would hold up their submitter for too long.
_MAX_TRIVIAL_JOBS = 256
# Handing a call to a worker and back adds about 100 µs. So one that holds up nobody else counts as trivial at this many
# times the work, if it was also quick last time. Some functions are far slower than their work suggests.
_LONE_CALL_FACTOR, _LONE_CALL_SECONDS = 128, 0.003
# How often the calls of a program are tried together, with one that has failed taken out each time.
_BATCH_ATTEMPTS = 3


class Engine:
    def __init__(
        self,
        backend: Backend,
        on_device_lost: Callable[[], None] = lambda: None,
        batched_program_bytes: int = DEFAULT_CODE_CACHE_BYTES // 4,
    ) -> None:
        self.backend = backend
        self.batched_programs = BatchedPrograms(backend, batched_program_bytes)
        self._on_device_lost = on_device_lost
        self.on_launch: Callable[[str, int], None] = lambda op, calls: None
        # Lane 0 is for trivial jobs, and has no thread.
        limits = (max(backend.trivial_work, _LANE_LIMITS[0]), *_LANE_LIMITS)
        self._lanes = [Batcher(limit * _JOBS_PER_BATCH) for limit in limits]
        self._program_lanes = self._lanes[:1] + [
            ProgramBatcher(limit * _JOBS_PER_BATCH, functools.partial(self._add_worker, index, programs=True))
            for index, limit in enumerate(limits[1:], 1)
        ]
        self._trivial = _Worker(self, self._lanes[0], urgent=True)
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        for index in range(1, len(self._lanes)):
            self._add_worker(index)

    def _add_worker(self, index: int, *, programs: bool = False) -> None:
        worker = _Worker(self, (self._program_lanes if programs else self._lanes)[index], urgent=index <= 1)
        thread = threading.Thread(target=worker.run, name="lane", daemon=True)
        thread.start()
        self._threads.append(thread)

    def submit(self, jobs: Sequence[Job], *, alone: bool = False) -> bool:
        """Queue jobs all at once, so that those that can share a launch do. If `alone`, no others are expected soon.

        Returns whether any are too trivial to be worth a worker's waking. Those wait for `run_trivial`.
        """
        by_lane: dict[Batcher, list[Job]] = {}
        trivial_work = self.backend.trivial_work if len(jobs) <= _MAX_TRIVIAL_JOBS else 0
        if alone and last_seconds(jobs[0].plan) < _LONE_CALL_SECONDS:
            trivial_work *= _LONE_CALL_FACTOR
        for job in jobs:
            if job.layout.count:
                work = job.plan.work
                lane = 0 if work <= trivial_work else 1 + bisect.bisect_left(_LANE_LIMITS, work)
                lanes = self._program_lanes if type(job.plan) is LoadedPlan else self._lanes
                by_lane.setdefault(lanes[lane], []).append(job)
            else:
                job.succeed([np.zeros(spec.nbytes, np.uint8).data for spec in job.plan.results])
        for batcher, group in by_lane.items():
            batcher.put(group)
        return self._lanes[0] in by_lane

    def run_trivial(self) -> None:
        """Run all queued trivial jobs here. Only one thread may call this."""
        self._trivial.run(wait=False)

    def failure(self, op: str, error: Exception, *, log: bool = True) -> errors.GradwireError:
        """What to tell the client of an exception in its call. From any thread.

        It is a new error: the exception's frames would hold on to the memory that a retry needs.
        """
        if isinstance(error, errors.GradwireError):
            return copy.copy(error)
        if isinstance(error, MemoryError):
            return errors.TooLargeError(f"{op}: the call does not fit in the memory of {self.backend.device}")
        if isinstance(error, DeviceLostError):
            _log.critical("%s has failed: %s", self.backend.device, error)
            self._on_device_lost()
            return errors.UnavailableError(f"{op}: the server's device has failed")
        if log:
            _log.error("%s failed", op, exc_info=error)
        return errors.InternalError(f"{op}: the server failed to compute this call; its log has the cause")

    def close(self, timeout: float | None = None) -> None:
        """End the workers, once they have run what is queued. Each is waited for up to `timeout`."""
        for lane in self._lanes + self._program_lanes:
            lane.close()
        for thread in self._threads:
            thread.join(timeout)


class _Running(NamedTuple):
    batch: list[Part]
    launch: Launch
    wait: Wait


class _Worker:
    def __init__(self, engine: Engine, lane: Batcher, *, urgent: bool) -> None:
        self._lane = lane
        self._runner = engine.backend.runner(urgent=urgent)
        self._engine = engine
        self._running: deque[_Running] = deque()
        self._failed: list[tuple[list[Part], errors.GradwireError]] = []

    def run(self, *, wait: bool = True) -> None:
        while self._step(wait):
            pass

    def _step(self, wait: bool) -> bool:
        # The next batch starts before the last is waited for, so that its upload overlaps that compute.
        batch = self._lane.take(wait=wait and not self._running)
        if not batch and not self._running:
            return False
        if batch:
            self._start(batch)
            self._lane.done(batch[0].job)
        if self._running and (not batch or len(self._running) == self._runner.depth):
            self._finish()
        while self._failed:
            self._recover(*self._failed.pop())
        return True

    def _start(self, batch: list[Part]) -> None:
        now = time.monotonic()
        for job, _, _ in batch:
            if job.deadline < now:
                job.fail(errors.DeadlineExceededError(f"{job.plan.op}: the call's time ran out in the queue"))
            elif not job.batch_calls:
                job.started, job.batch_calls = now, len(batch)
        if not (batch := [part for part in batch if not part.job.done]):
            return
        if isinstance(batch[0].job.plan, LoadedPlan):
            self._run_programs([part.job for part in batch])
            return
        try:
            self._engine.on_launch(batch[0].job.plan.op, len(batch))
            launch = _gather(batch)
            self._running.append(_Running(batch, launch, self._runner.start(launch)))
        except Exception as error:
            self._note_failure(batch, error)

    def _run_programs(self, jobs: list[Job]) -> None:
        """A call only ever fails in a launch of its own, so no error is another call's."""
        while self._running:
            self._finish()
        for _ in range(_BATCH_ATTEMPTS):
            if not (batch := self._engine.batched_programs.batch_of(jobs)):
                break
            self._engine.on_launch(jobs[0].plan.op, len(jobs))
            try:
                batch.run(self._runner.run_program)
                return
            except (errors.NotDifferentiableError, errors.OutOfRangeError) as error:
                # Only a guess at which call failed. A wrong one costs another attempt, since it then succeeds alone.
                suspect = min(int(error._position * batch.key.size), len(jobs) - 1)
            except Exception:
                break
            self._run_program(jobs.pop(suspect))
        for job in jobs:
            self._run_program(job)

    def _run_program(self, job: Job) -> None:
        plan, contents, job.batch_calls = job.plan, job.inputs(), 1
        assert isinstance(plan, LoadedPlan)
        held = {index: job.held[name] for index, name in enumerate(plan.read) if name in job.held}
        self._engine.on_launch(plan.op, 1)
        try:
            job.check()
            inputs = [contents[name] for name in plan.read]
            destinations = job.destinations
            if destinations and plan.has_flag:
                destinations = [*destinations, memoryview(bytearray(1))]
            run = ProgramRun(plan.program, inputs, held, job.check, job.stopwatch, destinations)
            job.finish_program(self._runner.run_program(run))
        except Exception as error:
            job.fail(in_program(self._engine.failure(plan.op, error), plan.op, plan.step_names))

    def _finish(self) -> None:
        batch, launch, wait = self._running.popleft()
        try:
            _scatter(batch, launch, wait())
        except Exception as error:
            self._note_failure(batch, error)

    def _note_failure(self, batch: list[Part], error: Exception) -> None:
        self._failed.append((batch, self._engine.failure(batch[0].job.plan.op, error, log=len(batch) == 1)))

    def _recover(self, batch: list[Part], failure: errors.GradwireError) -> None:
        """Run the halves of a failed batch, until the failure has just one job to fall on."""
        while self._running:
            self._finish()
        halves: list[list[Part]] = []
        if len(batch) > 1 and not isinstance(failure, errors.UnavailableError):
            halves = [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        elif batch[0].items > 1 and isinstance(failure, errors.TooLargeError):
            halves = [[half] for half in batch[0].cut(batch[0].items // 2)]
        else:
            for part in batch:
                part.job.fail(failure)
        for half in halves:
            self._start(half)
            if self._running:
                self._finish()


def _gather(batch: list[Part]) -> Launch:
    job, start, stop = batch[0]
    signature, names = job.layout.signature, zip(job.layout.names, job.layout.signature.inputs, strict=True)
    if len(batch) > 1 or (stop - start == job.layout.count and not job.destinations):
        each, items = [part.job.inputs() for part in batch], sum([part.stop for part in batch])
        inputs = [[stacks[name] for stacks in each] if spec else [] for name, spec in names]
        return Launch(signature, items, inputs, new_stacks(signature, items))

    def part_of(stack: Contents, item: Spec) -> memoryview:
        return memoryview(stack)[start * item.nbytes : stop * item.nbytes]

    inputs = [[part_of(job.inputs()[name], spec)] if spec else [] for name, spec in names]
    return Launch(signature, stop - start, inputs, list(map(part_of, job.outputs(), signature.results)))


def _scatter(batch: list[Part], launch: Launch, faults: Array | None) -> None:
    if faults is not None and not faults.any():
        faults = None
    outputs, end = [(stack, len(stack) // launch.items) for stack in launch.outputs], 0
    for job, start, stop in batch:
        begin, end = end, end + stop - start
        if faults is not None and (bad := np.flatnonzero(faults[begin:end])).size:
            reason = explain(job.plan, start + int(bad[0]), int(faults[begin + bad[0]]))
            job.fail(errors.NotDifferentiableError(f"{job.plan.op}: {reason}"))
        elif stop - start == job.layout.count:
            job.succeed([stack[begin * size : end * size] for stack, size in outputs])
        else:
            job.advance(stop - start)
