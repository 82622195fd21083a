"""Runs a launch on a GPU: one upload, the fused kernel or the formula, and one download."""

import contextlib
from collections import Counter, deque
from collections.abc import Iterator

import numpy as np

from gradwire_proto.dtypes import Array, contents_of
from gradwire_proto.errors import GradwireError
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import MAX_BATCH_BYTES, Launch, ProgramRun, Wait
from gradwire_server.backends.cuda.device import Device, Tensor
from gradwire_server.backends.cuda.fused import FUSED
from gradwire_server.backends.cuda.primitives import CudaPrimitives
from gradwire_server.backends.cuda.programs import CudaMachine
from gradwire_server.backends.cuda.slot import Packing, Slot
from gradwire_server.ops import OPS
from gradwire_server.ops.base import Stack
from gradwire_server.ops.layout import Signature

_FAULT = Spec((), np.int32)


class CudaBackend:
    trivial_work = 0  # any launch may have to wait for the GPU

    def __init__(self, gpu: Device, *, fused: bool = True, pinned_bytes: int = MAX_BATCH_BYTES) -> None:
        self.gpu = gpu
        self.device = f"cuda:{gpu.index}"
        self.name = gpu.name
        self.launches: Counter[str] = Counter()
        self._fused = FUSED if fused else {}
        self._pinned_bytes = pinned_bytes
        self._primitives = CudaPrimitives(gpu)
        self.machine = CudaMachine(gpu, self._primitives, self.compute)

    def runner(self, *, urgent: bool) -> "_Runner":
        return _Runner(self, self._pinned_bytes, urgent)

    def memory(self) -> tuple[int, int]:
        return self.gpu.memory()

    def compute(self, signature: Signature, count: int, inputs: list[Stack | None], outputs: list[Stack]) -> None:
        """Queue a batch's gradient. Each array is device bytes, and the faults are the last output, if any."""
        results = (*signature.results, _FAULT)[: len(outputs)]
        tensors = [
            Tensor(memory, signature.compute if spec is None else spec.dtype)
            for memory, spec in zip(inputs + outputs, signature.inputs + results, strict=True)
        ]
        fused = self._fused.get(signature.op)
        if fused is not None and fused(self.gpu, signature, count, *tensors):
            self.launches["fused"] += 1
            return

        self.launches["formula"] += 1
        arrays = [
            None if spec is None else self._primitives.load(memory, _stack(spec, count), signature.compute)
            for memory, spec in zip(inputs, signature.inputs, strict=True)
        ]
        values, faults = OPS[signature.op].formula(self._primitives, signature, *arrays)
        for memory, spec, value in zip(outputs, results, (*values, faults), strict=False):
            self._primitives.store(memory, _stack(spec, count), value)


class _Runner:
    # While the GPU computes one slot's batch, the host fills the other slot and starts its upload.
    depth = 2

    def __init__(self, backend: CudaBackend, pinned_bytes: int, urgent: bool) -> None:
        self._backend = backend
        self._gpu = backend.gpu
        self._pinned_bytes = pinned_bytes
        self._urgent = urgent
        self._free: deque[Slot] = deque()  # made on demand: an idle lane pins no memory

    def start(self, launch: Launch) -> Wait:
        faults = np.empty(launch.items, _FAULT.dtype) if OPS[launch.signature.op].explain else None
        going = Packing(launch.inputs)
        coming = Packing([[stack] for stack in launch.outputs] + ([] if faults is None else [[contents_of(faults)]]))
        with self._using(slot := self._take_slot()):
            # Device memory is pooled by stream, so what is freed here is safe until this stream has used it.
            uploaded = slot.upload(going)
            results = self._gpu.xp.empty(coming.nbytes, np.uint8)
            self._backend.compute(launch.signature, launch.items, going.views(uploaded), coming.views(results))
            receive = slot.download(coming, results)

        def wait() -> Array | None:
            with self._using(slot):
                receive()
            self._free.append(slot)
            return faults

        return wait

    def run_program(self, program: ProgramRun) -> list[memoryview]:
        with self._using(slot := self._take_slot()):
            results = self._backend.machine.run(slot, program)
        self._free.append(slot)
        return results

    def _take_slot(self) -> Slot:
        with self._diagnosing():
            return self._free.pop() if self._free else Slot(self._gpu, self._pinned_bytes, urgent=self._urgent)

    @contextlib.contextmanager
    def _using(self, slot: Slot) -> Iterator[None]:
        with self._diagnosing(), slot.current():
            try:
                yield
            except Exception:
                self._gpu.event()()  # a copy may still be using the slot's buffers
                self._free.append(slot)
                raise

    @contextlib.contextmanager
    def _diagnosing(self) -> Iterator[None]:
        try:
            yield
        except GradwireError:
            raise
        except Exception as error:
            meaning = self._gpu.diagnose(error)
            if isinstance(meaning, MemoryError):
                self._backend.machine.resident.clear()  # the host still has them
            if meaning is error:
                raise
            raise meaning from error


def _stack(item: Spec, count: int) -> Spec:
    return Spec((count, *item.shape), item.dtype)
