"""Finds the program that runs several queued calls as one launch.

A gradient's own program takes a stack of any length. For a loss, vmap makes one in the background: of any length if
the compiler can, and else for a power of two of calls. Until that is ready, the calls run one by one.
"""

import contextlib
import functools
import logging
import threading
from collections.abc import Sequence
from typing import NamedTuple

from gradwire_graph import derived
from gradwire_graph.graph import watching
from gradwire_graph.loss import estimated_cost
from gradwire_proto.errors import GradwireError, TooLargeError
from gradwire_server.backends.base import Backend, Program
from gradwire_server.compiler import Batch, LengthNeededError, compile_loss
from gradwire_server.engine.compiled import Compiled, LossPlan, Programs, Uncompilable
from gradwire_server.engine.job import Job
from gradwire_server.engine.launches import Batched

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
# These programs hold no client's values, so all clients share them. In the cache they have an owner of their own.
_OWNER = "batches"


class _Key(NamedTuple):
    program: bytes
    batch: Batch


class BatchedPrograms:
    """For any thread."""

    def __init__(self, backend: Backend, programs: Programs) -> None:
        self._backend, self._programs = backend, programs
        self._lock = threading.Lock()
        self._compiling: threading.Thread | None = None

    def find(self, jobs: Sequence[Job]) -> Batched | None:
        """For jobs with one signature, if they can run together now."""
        first, plan, calls = jobs[0], jobs[0].plan, len(jobs)
        assert first.compiled is not None
        if not isinstance(plan, LossPlan):
            return Batched(first.compiled.program)
        # Only the very same held tensor is shared, and each call had to name that with a key of its own client's.
        others = [job.held for job in jobs if job.held is not first.held]
        shared = {name for name, tensor in first.held.items() if all(held.get(name) is tensor for held in others)}
        mapped = tuple([index for index, name in enumerate(plan.read) if name not in shared])
        if calls < _MIN_CALLS or not mapped:
            return None

        size = 1 << (calls - 1).bit_length()
        keys = [_Key(first.compiled.key, Batch(mapped, each)) for each in (None, size, 2 * size, _MAX_PADDING * size)]
        untried: list[_Key] = []
        batched = None
        for key in keys:
            compiled = self._programs.get(key, _OWNER)
            if isinstance(compiled, Compiled) and _fits(key.batch, calls, first, compiled.program):
                batched = Batched(compiled.program, shared, key.batch.size)
                break
            if compiled is None and key.batch.size in (None, size):
                untried.append(key)
        if untried:
            self._start_compiling(untried, first, size)
        return batched

    def wait(self) -> None:
        """Until nothing is being compiled."""
        if thread := self._compiling:
            thread.join()

    def _start_compiling(self, keys: Sequence[_Key], job: Job, size: int) -> None:
        """Unless another is being compiled."""
        with self._lock:
            if not self._compiling:
                arguments = keys, job.plan, _granted(size, job), size
                self._compiling = threading.Thread(target=self._add, args=arguments, name="compiler", daemon=True)
                self._compiling.start()

    def _add(self, keys: Sequence[_Key], plan: LossPlan, memory: int, size: int) -> None:
        """Tries the keys in turn, until one has a program."""
        for key in keys:
            program = self._compile(key.batch, plan, memory, size)
            if program and _ENTRY_BYTES + program.nbytes <= self._programs.capacity:
                self._programs.put(key, Compiled(key.program, program), _ENTRY_BYTES + program.nbytes, _OWNER)
                break
            self._programs.put(key, Uncompilable(), _ENTRY_BYTES, _OWNER)
        self._compiling = None

    def _compile(self, batch: Batch, plan: LossPlan, memory: int, size: int) -> Program | None:
        assert plan.function is not None
        function, wrt = plan.function, plan.wrt
        compile_for = functools.partial(
            compile_loss, function, wrt, memory=memory, guards=plan.source.guards, flag=plan.has_flag, batch=batch
        )
        try:
            with contextlib.suppress(GradwireError, LengthNeededError, MemoryError), watching(_check_size):
                cost = estimated_cost(derived.batched(derived.with_gradients(function, wrt), batch.mapped, size), ())
                backend, executable = self._backend.place(cost, compile_for)
                return backend.load(executable)
        except Exception:
            _log.exception("a program for a batch of calls failed to compile, so they will run one by one")
        return None


def _granted(calls: int, job: Job) -> int:
    """Each call was granted memory for all its inputs, held or not, and for its results and workspace."""
    assert job.compiled is not None
    return calls * (job.plan.input_bytes + job.plan.result_bytes + job.compiled.program.peak_bytes) + _SPARE_BYTES


def _fits(batch: Batch, calls: int, job: Job, program: Program) -> bool:
    """The mapped inputs are there twice: as they came, and stacked."""
    plan, items = job.plan, batch.size or calls
    mapped = sum([plan.specs[plan.read[index]].nbytes for index in batch.mapped])
    return items * (2 * mapped + plan.result_bytes) + program.peak_bytes_for(items) <= _granted(calls, job)


def _check_size(nodes: int) -> None:
    if nodes > _MAX_NODES:
        raise TooLargeError("the program is too long to batch")
