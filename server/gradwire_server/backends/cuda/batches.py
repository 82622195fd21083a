"""The program for a batch of single calls: the launch of a hand-written kernel, or else the compiled formula."""

import itertools
import logging
import threading
from collections import Counter
from collections.abc import Sequence

from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.loader import Loader
from gradwire_server.backends.cuda.program import CudaProgram
from gradwire_server.cache import Cache
from gradwire_server.compiler import compile_function
from gradwire_server.compiler.executable import Address, ArrayRef, Buffer, Executable, LibraryCall, Memory, Stage
from gradwire_server.ops import KernelCall, formula
from gradwire_server.ops.formulas import stacked
from gradwire_server.ops.layout import Signature

_log = logging.getLogger(__name__)

# Up to this much work, a CPU core has the answer sooner than NVRTC has the code.
_WORK_OF_A_BUILD = 1 << 33


class Batches:
    def __init__(self, loader: Loader, cache_bytes: int) -> None:
        self.launches: Counter[str] = Counter()
        self._loader = loader
        self._programs: Cache[tuple[Signature, int], CudaProgram] = Cache(cache_bytes)
        self._building = threading.Lock()  # held while a thread of ours builds

    def program_for(self, signature: Signature, count: int) -> CudaProgram:
        """It has the inputs and outputs of the formula."""
        return self._cached(signature, count) or self._load(signature, count, self._executable(signature, count))

    def ready_for(self, signature: Signature, count: int) -> CudaProgram | None:
        """The same, or None if the batch is too short to wait for its kernels. They are then built for later ones."""
        if program := self._cached(signature, count):
            return program
        executable = self._executable(signature, count)
        if self._loader.has_code_for(executable) or executable.work > _WORK_OF_A_BUILD:
            return self._load(signature, count, executable)
        if self._building.acquire(blocking=False):
            threading.Thread(target=self._build, args=(signature, count, executable), name="nvrtc", daemon=True).start()
        return None

    def _cached(self, signature: Signature, count: int) -> CudaProgram | None:
        self.launches["fused" if self._loader.has_kernel(signature) else "formula"] += 1
        return self._programs.get((signature, count))

    def _load(self, signature: Signature, count: int, executable: Executable) -> CudaProgram:
        program = self._loader.load(executable)
        self._programs.put((signature, count), program, program.nbytes)
        return program

    def _build(self, signature: Signature, count: int, executable: Executable) -> None:
        try:
            self._load(signature, count, executable)
        except Exception:
            _log.exception("the kernels of %s were not built, so the CPU goes on answering", signature.op)
        finally:
            self._building.release()

    def _executable(self, signature: Signature, count: int) -> Executable:
        if self._loader.has_kernel(signature):
            return self._lone_call(KernelCall(signature, count))
        return compile_function(formula(signature, count), self._loader.target)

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
            workspace_bytes=self._loader.target.workspace(op, [*inputs, *outputs]),
            fault_bytes=0,
        )
