"""The CUDA back end."""

import functools
from collections.abc import Callable

from gradwire_graph.cost import Cost
from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, MAX_BATCH_BYTES, Backend
from gradwire_server.backends.cuda import estimate
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.loader import Loader
from gradwire_server.backends.cuda.memory import DeviceMemory
from gradwire_server.backends.cuda.program import CudaProgram
from gradwire_server.backends.cuda.runner import CudaRunner
from gradwire_server.backends.cuda.slot import Slot
from gradwire_server.compiler.executable import Executable, Target


class CudaBackend:
    trivial_work = 0  # any launch may have to wait for the GPU

    def __init__(
        self,
        gpu: Device,
        *,
        native: bool = True,
        pinned_bytes: int = MAX_BATCH_BYTES,
        cache_bytes: int = DEFAULT_CODE_CACHE_BYTES,
    ) -> None:
        """Unless `native`, Python queues each launch, through the device's own methods and bindings."""
        self.gpu = gpu
        self.device = f"cuda:{gpu.index}"
        self.name = gpu.name
        self.native = native
        # If this is set, it takes the programs that it would finish sooner.
        self.cpu: Backend | None = None
        self.budget = DeviceMemory(gpu)
        self.loader = Loader(gpu, self.budget, cache_bytes, native=native)
        self.target = self.loader.target
        self._pinned_bytes = pinned_bytes

    def leaves_to_cpu(self, cost: Cost) -> bool:
        return self.cpu is not None and estimate.is_too_small_for_a_gpu(cost)

    def place(self, cost: Cost, compile_for: Callable[[Target], Executable]) -> tuple[Backend, Executable]:
        if self.cpu is None:
            return self, compile_for(self.target)
        if not estimate.is_too_small_for_a_gpu(cost):
            executable = compile_for(self.target)
            if estimate.prefers_the_gpu(executable, cost, self.gpu.multiprocessors, self.cpu.target.threads):
                return self, executable
            del executable  # two would take more memory than compiling was granted
        return self.cpu, compile_for(self.cpu.target)

    def load(self, executable: Executable) -> CudaProgram:
        return self.loader.load(executable)

    def runner(self, *, urgent: bool) -> CudaRunner:
        new_slot = functools.partial(Slot, self.gpu, self._pinned_bytes, urgent=urgent)
        cpu = self.cpu.runner(urgent=urgent) if self.cpu else None
        return CudaRunner(self.gpu, self.budget, new_slot, cpu)

    def memory(self) -> tuple[int, int]:
        return self.gpu.memory()

    def trim(self) -> None:
        self.budget.trim()
        if self.cpu:
            self.cpu.trim()
