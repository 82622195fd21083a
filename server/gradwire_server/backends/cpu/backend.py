"""The CPU back end: compiled programs, on all cores."""

import time
from collections.abc import Callable, Sequence

from threadpoolctl import threadpool_limits

from gradwire_graph.cost import Cost
from gradwire_server import host
from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, HeldTensor, ProgramRun, contents_on_host
from gradwire_server.backends.cpu.arenas import ResultMemory
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.program import CpuProgram, Loader
from gradwire_server.compiler.executable import Executable, Target


class CpuBackend:
    device = "cpu"
    trivial_work = 1 << 20

    def __init__(self, *, threads: int | None = None, cache_bytes: int = DEFAULT_CODE_CACHE_BYTES) -> None:
        threadpool_limits(1, user_api="blas")
        self._pool = Pool(threads)
        self._loader = Loader(self._pool, cache_bytes)
        self.result_memory = ResultMemory()
        self.target = self._loader.target
        self.name = f"{host.processor_name()}, {self._pool.threads} threads"

    def runner(self, *, urgent: bool) -> "CpuRunner":
        return CpuRunner(self, Pool(self._pool.threads))

    def memory(self) -> tuple[int, int]:
        return host.resident_memory(), host.usable_memory()

    def trim(self) -> None:
        self.result_memory.drop_spare()

    def leaves_to_cpu(self, cost: Cost) -> bool:
        return True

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
        return program.run(list(map(contents_on_host, run.inputs)), run.check, pool, run.destinations, run.items)


class CpuRunner:
    """Its programs have threads of their own, or a long one would keep all the pool's from a short one."""

    def __init__(self, backend: CpuBackend, pool: Pool) -> None:
        self._backend, self._pool = backend, pool

    def run_program(self, run: ProgramRun) -> list[memoryview]:
        return self._backend.run_program(run, self._pool)

    def run_and_hold(self, run: ProgramRun, hold: Sequence[int]) -> tuple[list[memoryview], dict[int, HeldTensor]]:
        specs = run.program.executable.outputs
        outputs = self.run_program(
            run._replace(destinations=self._backend.result_memory.take([x.nbytes for x in specs]))
        )
        held = {position: HeldTensor(specs[position], outputs[position]) for position in hold}
        return [output for position, output in enumerate(outputs) if position not in held], held
