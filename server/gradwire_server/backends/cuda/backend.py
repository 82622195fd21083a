"""The CUDA back end. A loss is a program, and so is a batch of single calls: a hand-written kernel, or its formula."""

import functools
import itertools
from collections import Counter
from collections.abc import Sequence

from gradwire_graph.graph import Op
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import DEFAULT_CODE_CACHE_BYTES, MAX_BATCH_BYTES
from gradwire_server.backends.cuda import fused as fused_kernels
from gradwire_server.backends.cuda.cache import Cache
from gradwire_server.backends.cuda.code import Generated, HandWritten
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.library import Library
from gradwire_server.backends.cuda.memory import DeviceMemory
from gradwire_server.backends.cuda.program import CudaProgram
from gradwire_server.backends.cuda.runner import CudaRunner
from gradwire_server.backends.cuda.slot import Slot
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import (
    Address,
    ArrayRef,
    Buffer,
    Executable,
    LibraryCall,
    Memory,
    Stage,
    Target,
)
from gradwire_server.ops import KernelCall, formula, signature_of
from gradwire_server.ops.formulas import stacked
from gradwire_server.ops.layout import Signature

# A tile this large keeps any GPU busy for far longer than its launches take.
_MAX_TILE_BYTES = 1 << 30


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
        self.launches: Counter[str] = Counter()
        self.budget = DeviceMemory(gpu)
        self.hand_written = HandWritten(gpu)
        # A batch's program keeps its code loaded, so the two caches share the limit.
        self.generated = Generated(gpu, cache_bytes // 2)
        self._batches: Cache[tuple[Signature, int], CudaProgram] = Cache(cache_bytes // 2)
        self._library = Library(self.hand_written)
        self._fused = fused
        self._pinned_bytes = pinned_bytes
        self.target = Target(
            threads=1,
            tile_bytes=min(_MAX_TILE_BYTES, gpu.capacity // 8),
            cached=False,
            literal_size=1,
            wide_sums=False,
            mixed_reductions=False,
            workspace=self._library.workspace,
            has_kernel=self._has_kernel,
        )

    def load(self, executable: Executable) -> CudaProgram:
        return self.budget.retrying(lambda: CudaProgram(self.gpu, self._library, self.generated, executable))

    def runner(self, *, urgent: bool) -> CudaRunner:
        new_slot = functools.partial(Slot, self.gpu, self._pinned_bytes, urgent=urgent)
        return CudaRunner(self.gpu, self.budget, self.program_for, new_slot)

    def memory(self) -> tuple[int, int]:
        return self.gpu.memory()

    def program_for(self, signature: Signature, count: int) -> CudaProgram:
        """For a batch of single calls, with the inputs and outputs of its formula."""
        fused = self._fused and fused_kernels.has_kernel(signature)
        self.launches["fused" if fused else "formula"] += 1
        if (program := self._batches.get((signature, count))) is None:
            if fused:
                program = self.load(self._lone_call(KernelCall(signature, count)))
            else:
                program = self.load(compile_function(formula(signature, count), self.target))
            self._batches.put((signature, count), program, program.nbytes)
        return program

    def _has_kernel(self, op: Op, specs: Sequence[Spec]) -> bool:
        """Inside a loss, a gradient that only moves or scales elements is better fused with its neighbours."""
        signature = signature_of(op, specs)
        if not self._fused or signature.gradient is None or signature.gradient.moves_only:
            return False
        return signature.params != ("mean",) and fused_kernels.has_kernel(signature)

    def _lone_call(self, op: KernelCall) -> Executable:
        """The compiler would take far longer to arrive at the same."""
        inputs = [stacked(item, op.count) for item in op.signature.inputs if item]
        outputs, blocks = op.infer(), itertools.count(len(Memory))

        def arrays(specs: Sequence[Spec]) -> tuple[ArrayRef, ...]:
            return tuple(
                ArrayRef(Address(Buffer(next(blocks), spec.nbytes)), spec.dtype, spec.shape, ()) for spec in specs
            )

        return Executable(
            inputs,
            outputs,
            [Stage([LibraryCall(op, arrays(inputs), arrays(outputs))])],
            constants=b"",
            checks=(),
            arena_bytes=0,
            scratch_bytes=0,
            workspace_bytes=self._library.workspace(op, [*inputs, *outputs]),
            fault_bytes=0,
        )
