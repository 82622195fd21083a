"""Runs queued calls of one program as one launch, with a program that vmap has made from theirs.

Such a program is compiled in the background, for a power of two of calls. Until it is ready, they run one by one.
"""

import contextlib
import functools
import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire_graph import derived
from gradwire_graph.graph import watching
from gradwire_graph.loss import estimated_cost
from gradwire_proto.errors import GradwireError, TooLargeError
from gradwire_server import compiler
from gradwire_server.backends.base import Backend, Program, ProgramRun
from gradwire_server.compiler import compile_loss
from gradwire_server.engine.job import Job, LoadedPlan

_log = logging.getLogger(__name__)

# Fewer calls than this gain too little to be worth a compilation.
_MIN_CALLS = 4
# While the right program is being compiled, one for up to this many times the calls will do.
_MAX_PADDING = 4
# Bounds the memory that compiling takes, at some 32 MiB.
_MAX_NODES = 8192
# A launch may take this much beyond what its calls were granted.
_SPARE_BYTES = 8 << 20
_ENTRY_BYTES = 1024


class _Key(NamedTuple):
    program: bytes
    mapped: tuple[int, ...]  # the inputs that differ from call to call
    size: int


class Batch(NamedTuple):
    """Calls, and the program for all of them. The last call is repeated to fill it."""

    jobs: Sequence[Job]
    key: _Key
    program: Program

    def run(self, run_program: Callable[[ProgramRun], list[memoryview]]) -> None:
        first, count = self.jobs[0], len(self.jobs)
        names, each = first.plan.read, [job.inputs() for job in self.jobs]
        each += each[-1:] * (self.key.size - count)
        inputs = [each[0][name] for name in names]
        held = {index: first.held[name] for index, name in enumerate(names) if index not in self.key.mapped}
        for index in self.key.mapped:
            inputs[index] = b"".join([contents[names[index]] for contents in each])
        stacks = run_program(ProgramRun(self.program, inputs, held, self._check))
        sizes = [len(stack) // self.key.size for stack in stacks]
        results = [
            [stack[item * size : (item + 1) * size] for item in range(count)]
            for stack, size in zip(stacks, sizes, strict=True)
        ]
        for job, *own in zip(self.jobs, *results, strict=True):
            job.finish_program(own)

    def _check(self) -> None:
        now = time.monotonic()
        if all(job.deadline < now for job in self.jobs):
            self.jobs[0].check()


class BatchedPrograms:
    """For any thread. The programs hold no client's values, so all clients share them."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self.nbytes = 0
        self._backend, self._capacity = backend, capacity
        self._programs: OrderedDict[_Key, Program | None] = OrderedDict()  # None for one that cannot be compiled
        self._lock = threading.Lock()
        self._compiling: threading.Thread | None = None

    def batch_of(self, jobs: Sequence[Job]) -> Batch | None:
        """For jobs with one signature, if they can run together now."""
        first, plan = jobs[0], jobs[0].plan
        if len(jobs) < _MIN_CALLS or not isinstance(plan, LoadedPlan):
            return None
        # Only the very same held tensor is shared, and each call had to name that with a key of its own client's.
        others = [job.held for job in jobs if job.held is not first.held]
        shared = {name for name, tensor in first.held.items() if all(held.get(name) is tensor for held in others)}
        mapped = tuple([index for index, name in enumerate(plan.read) if name not in shared])
        if not mapped:
            return None
        best = _Key(plan.key, mapped, 1 << (len(jobs) - 1).bit_length())
        with self._lock:
            if best not in self._programs and not self._compiling:
                self._compiling = threading.Thread(target=self._add, args=(best, plan), name="compiler", daemon=True)
                self._compiling.start()
            for key in (best._replace(size=best.size * factor) for factor in (1, 2, _MAX_PADDING)):
                if (program := self._programs.get(key)) and _bytes_of(key, plan, program) <= _granted(len(jobs), plan):
                    self._programs.move_to_end(key)
                    return Batch(jobs, key, program)
        return None

    def wait(self) -> None:
        """Until nothing is being compiled."""
        if thread := self._compiling:
            thread.join()

    def _add(self, key: _Key, plan: LoadedPlan) -> None:
        program = None
        try:
            with contextlib.suppress(GradwireError, MemoryError), watching(_check_size):
                program = self._compile(key, plan)
        except Exception:
            _log.exception("a program for a batch of calls failed to compile, so they will run one by one")
        with self._lock:
            self._programs[key] = program = program if _size_of(program) <= self._capacity else None
            self.nbytes += _size_of(program)
            while self.nbytes > self._capacity:
                self.nbytes -= _size_of(self._programs.popitem(last=False)[1])
            self._compiling = None

    def _compile(self, key: _Key, plan: LoadedPlan) -> Program:
        assert plan.function is not None
        batched = functools.partial(derived.batched, mapped=key.mapped, size=key.size)
        compile_for = functools.partial(
            compile_loss,
            plan.function,
            plan.wrt,
            memory=_granted(key.size, plan),
            guards=plan.source.guards,
            flag=plan.has_flag,
            batch=compiler.Batch(key.mapped, key.size),
        )
        cost = estimated_cost(batched(derived.with_gradients(plan.function, plan.wrt)), ())
        backend, executable = self._backend.place(cost, compile_for)
        return backend.load(executable)


def _granted(calls: int, plan: LoadedPlan) -> int:
    """Each call was granted memory for all its inputs, held or not, and for its results and workspace."""
    return calls * (plan.input_bytes + plan.result_bytes + plan.program.peak_bytes) + _SPARE_BYTES


def _bytes_of(key: _Key, plan: LoadedPlan, program: Program) -> int:
    """The mapped inputs are there twice: as they came, and stacked."""
    mapped = sum([plan.specs[plan.read[index]].nbytes for index in key.mapped])
    return key.size * (2 * mapped + plan.result_bytes) + program.peak_bytes


def _size_of(program: Program | None) -> int:
    return _ENTRY_BYTES + (program.nbytes if program else 0)


def _check_size(nodes: int) -> None:
    if nodes > _MAX_NODES:
        raise TooLargeError("the program is too long to batch")
