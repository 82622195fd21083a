"""The CUDA back end. A loss is a program, and so is a batch of single calls."""

import functools

from gradwire_graph.cost import Cost
from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, MAX_BATCH_BYTES, Backend
from gradwire_server.backends.cuda.batches import Batches
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.loader import Loader
from gradwire_server.backends.cuda.memory import DeviceMemory
from gradwire_server.backends.cuda.program import CudaProgram
from gradwire_server.backends.cuda.runner import CudaRunner
from gradwire_server.backends.cuda.slot import Slot
from gradwire_server.compiler.executable import Executable

# A CPU core gets through this much work in about 10 µs, which is less than Python takes to queue a launch.
_WORK_PER_LAUNCH = 1 << 18


class CudaBackend:
    trivial_work = 0  # any launch may have to wait for the GPU

    def __init__(
        self,
        gpu: Device,
        *,
        fused: bool = True,
        pinned_bytes: int = MAX_BATCH_BYTES,
        cache_bytes: int = DEFAULT_CODE_CACHE_BYTES,
    ) -> None:
        self.gpu = gpu
        self.device = f"cuda:{gpu.index}"
        self.name = gpu.name
        # If this is set, it takes the losses that are too small for a GPU, and calls whose kernels are not yet built.
        self.cpu: Backend | None = None
        self.budget = DeviceMemory(gpu)
        # A batch's program keeps its code loaded, so the two caches share the limit.
        self.loader = Loader(gpu, self.budget, cache_bytes // 2, fused=fused)
        self.batches = Batches(self.loader, cache_bytes // 2)
        self.target = self.loader.target
        self.launches = self.batches.launches
        self._pinned_bytes = pinned_bytes

    def chosen_for(self, cost: Cost) -> Backend:
        if self.cpu and cost.work < _WORK_PER_LAUNCH * cost.steps_run:
            return self.cpu
        return self

    def load(self, executable: Executable) -> CudaProgram:
        return self.loader.load(executable)

    def runner(self, *, urgent: bool) -> CudaRunner:
        new_slot = functools.partial(Slot, self.gpu, self._pinned_bytes, urgent=urgent)
        cpu = self.cpu.runner(urgent=urgent) if self.cpu else None
        return CudaRunner(self.gpu, self.budget, self.batches, new_slot, cpu)

    def memory(self) -> tuple[int, int]:
        return self.gpu.memory()
