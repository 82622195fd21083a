"""The CPU back end: batches of single calls, and compiled programs, on all cores."""

import dataclasses
import time
from collections import Counter
from collections.abc import Callable

import numpy as np
from threadpoolctl import threadpool_limits

from gradwire_graph.cost import Cost
from gradwire_proto.dtypes import INT32, Array, Contents
from gradwire_proto.spec import Spec
from gradwire_server import host
from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, Launch, ProgramRun, Wait
from gradwire_server.backends.cpu import batches
from gradwire_server.backends.cpu.kernels import KernelCache
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import CpuProgram, Loader
from gradwire_server.compiler.executable import Executable, Target
from gradwire_server.ops import can_fail


class CpuBackend:
    device = "cpu"
    trivial_work = 1 << 20

    def __init__(
        self, *, fused: bool = True, threads: int | None = None, cache_bytes: int = DEFAULT_CODE_CACHE_BYTES
    ) -> None:
        threadpool_limits(1, user_api="blas")
        self._pool = Pool(threads)
        self.kernels = KernelCache() if fused else None
        self._loader = Loader(self._pool, cache_bytes)
        self.target = self._loader.target
        if not fused:
            self.target = dataclasses.replace(self.target, has_kernel=lambda op, specs: False)
        self.name = f"{host.processor_name()}, {self._pool.threads} threads"
        self.launches: Counter[str] = Counter()

    def runner(self, *, urgent: bool) -> "CpuRunner":
        return CpuRunner(self, Pool(self._pool.threads))

    def memory(self) -> tuple[int, int]:
        return host.resident_memory(), host.usable_memory()

    def place(self, cost: Cost, compile_for: Callable[[Target], Executable]) -> tuple["CpuBackend", Executable]:
        return self, compile_for(self.target)

    def load(self, executable: Executable) -> CpuProgram:
        return self._loader.load(executable)

    def run_program(self, run: ProgramRun, pool: Pool | None = None) -> list[memoryview]:
        program = run.program
        assert isinstance(program, CpuProgram)
        if run.stopwatch:
            start = time.perf_counter()
            program = CpuProgram(self._loader, program.executable, run.stopwatch)
            run.stopwatch.setup_seconds = time.perf_counter() - start
        return program.run(run.inputs, run.check, pool, run.destinations)

    def start(self, launch: Launch) -> Wait:
        signature, items = launch.signature, launch.items
        inputs = [
            _stack(spec, items, each[0] if len(each) == 1 else b"".join(each))
            for spec, each in zip(signature.inputs, launch.inputs, strict=True)
            if spec
        ]
        outputs = [_stack(spec, items, each) for spec, each in zip(signature.results, launch.outputs, strict=True)]
        faults = np.empty(items, INT32) if can_fail(signature) else None
        kernel = self.kernels.ready_for(signature) if self.kernels else None
        self.launches["fused" if kernel else "formula"] += 1
        batches.compute(self._pool, signature, kernel, inputs, outputs if faults is None else [*outputs, faults])
        return lambda: faults


class CpuRunner:
    """Its programs have threads of their own, or a long one would keep all the pool's from a short one."""

    depth = 1

    def __init__(self, backend: CpuBackend, pool: Pool) -> None:
        self._backend, self._pool = backend, pool

    def start(self, launch: Launch) -> Wait:
        return self._backend.start(launch)

    def run_program(self, run: ProgramRun) -> list[memoryview]:
        return self._backend.run_program(run, self._pool)


def _stack(item: Spec, items: int, contents: Contents) -> Array:
    return np.ndarray((items, *item.shape), item.dtype, contents)
