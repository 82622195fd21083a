"""Runs jobs on a back end, in batches, and keeps each job's failure to itself."""

import bisect
import copy
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from gradwire_graph.loss import in_program
from gradwire_proto import errors
from gradwire_server.backends.base import Backend, DeviceLostError
from gradwire_server.engine.batched_programs import BatchedPrograms
from gradwire_server.engine.batcher import Batcher
from gradwire_server.engine.compiled import LossPlan, Programs
from gradwire_server.engine.job import Job, Part, last_seconds
from gradwire_server.engine.launches import run_alone, run_together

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


class Engine:
    def __init__(self, backend: Backend, programs: Programs, on_device_lost: Callable[[], None] = lambda: None) -> None:
        self.backend = backend
        self.programs = programs
        self.batched_programs = BatchedPrograms(backend, programs)
        self.on_launch: Callable[[str, int], None] = lambda op, calls: None
        self._on_device_lost = on_device_lost
        self._threads: list[threading.Thread] = []
        self._lanes = [
            Batcher(limit * _JOBS_PER_BATCH, functools.partial(self._add_worker, index))
            for index, limit in enumerate(_LANE_LIMITS)
        ]
        self._trivial_lane = Batcher(max(backend.trivial_work, _LANE_LIMITS[0]) * _JOBS_PER_BATCH)
        self._trivial_worker = _Worker(self, self._trivial_lane, urgent=True)

    def submit(self, jobs: Sequence[Job], *, alone: bool = False) -> bool:
        """Queue jobs all at once, so that those that can share a launch do. If `alone`, no others are expected soon.

        Returns whether any are too trivial to be worth a worker's waking. Those wait for `run_trivial`.
        """
        by_lane: dict[Batcher, list[Job]] = {}
        trivial_work = self.backend.trivial_work if len(jobs) <= _MAX_TRIVIAL_JOBS else 0
        if alone and last_seconds(jobs[0].plan) < _LONE_CALL_SECONDS:
            trivial_work *= _LONE_CALL_FACTOR
        for job in jobs:
            if job.items:
                work = job.plan.work
                is_trivial = work <= trivial_work
                lane = self._trivial_lane if is_trivial else self._lanes[bisect.bisect_left(_LANE_LIMITS, work)]
                by_lane.setdefault(lane, []).append(job)
            else:
                job.succeed([np.zeros(spec.nbytes, np.uint8).data for spec in job.plan.results])
        for lane, group in by_lane.items():
            lane.put(group)
        return self._trivial_lane in by_lane

    def run_trivial(self) -> None:
        """Run all queued trivial jobs here. Only one thread may call this."""
        self._trivial_worker.run()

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
        for lane in self._lanes:
            lane.close()
        for thread in self._threads:
            thread.join(timeout)

    def _add_worker(self, lane: int) -> None:
        worker = _Worker(self, self._lanes[lane], urgent=lane == 0)
        thread = threading.Thread(target=worker.run, name="lane", daemon=True)
        thread.start()
        self._threads.append(thread)


class _Worker:
    def __init__(self, engine: Engine, lane: Batcher, *, urgent: bool) -> None:
        self._engine, self._lane = engine, lane
        self._runner = engine.backend.runner(urgent=urgent)

    def run(self) -> None:
        while batch := self._lane.take():
            self._run(batch)
            self._lane.done(batch)
            del batch  # or an idle worker would keep the last results alive

    def _run(self, batch: list[Part]) -> None:
        now = time.monotonic()
        for job, _, _ in batch:
            if job.deadline < now:
                job.fail(errors.DeadlineExceededError(f"{job.plan.op}: the call's time ran out in the queue"))
        parts = [part for part in batch if not part.job.done]
        if len(parts) > 1 and (batched := self._engine.batched_programs.find([part.job for part in parts])):
            self._launch(parts, functools.partial(run_together, self._runner, parts, batched))
        else:
            for part in parts:
                self._launch([part], functools.partial(run_alone, self._runner, part))

    def _launch(self, parts: list[Part], run: Callable[[], None]) -> None:
        now, first = time.monotonic(), parts[0].job
        for job, _, _ in parts:
            if not job.batch_calls:
                job.started, job.batch_calls = now, len(parts)
        self._engine.on_launch(first.plan.op, len(parts))
        try:
            run()
            return
        except Exception as error:
            failure = self._engine.failure(first.plan.op, error, log=len(parts) == 1)
        self._recover(parts, failure)

    def _recover(self, parts: list[Part], failure: errors.GradwireError) -> None:
        """Runs the halves of a failed launch, until the failure has just one job to fall on."""
        first = parts[0]
        if len(parts) > 1 and not isinstance(failure, errors.UnavailableError):
            self._run(parts[: len(parts) // 2])
            self._run(parts[len(parts) // 2 :])
        elif first.items > 1 and isinstance(failure, errors.TooLargeError):
            for half in first.cut(first.items // 2):
                self._run([half])
        else:
            for job, _, _ in parts:
                step_names = job.plan.step_names if isinstance(job.plan, LossPlan) else ()
                job.fail(in_program(failure, job.plan.op, step_names))
