"""Runs a program on a GPU: one upload of what is not held, the instructions, and one download."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire_proto import dtypes
from gradwire_proto.dtypes import DType, contents_of
from gradwire_proto.spec import Spec
from gradwire_server.backends.base import HeldTensor, ProgramRun
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.primitives import CudaPrimitives
from gradwire_server.backends.cuda.slot import Packing, Slot
from gradwire_server.ops import OPS
from gradwire_server.ops.base import Stack
from gradwire_server.ops.layout import Signature
from gradwire_server.programs import storage_dtype


class CudaMachine:
    def __init__(self, gpu: Device, primitives: CudaPrimitives, compute: Callable[..., None]) -> None:
        self.primitives = primitives
        # A held tensor's copy on the GPU, for as long as the server holds it.
        self.resident: weakref.WeakKeyDictionary[HeldTensor, Stack] = weakref.WeakKeyDictionary()
        self._gpu = gpu
        self._compute = compute

    def run(self, slot: Slot, program: ProgramRun) -> list[memoryview]:
        plan, names = program.schedule.plan, program.schedule.inputs
        # This keeps them to the end, when our stream has finished with them, whatever is dropped meanwhile.
        memory = {name: self._resident(slot, program.held[name]) for name in names if name in program.held}
        going = Packing([[program.contents[name]] for name in names if name not in memory])
        memory |= zip([name for name in names if name not in memory], going.views(slot.upload(going)), strict=True)
        try:
            arrays = program.schedule.run(self, lambda name: self._load(memory[name], plan.specs[name]), program.check)
            specs = [*plan.results, *[Spec(each.shape, each.dtype) for each in arrays[len(plan.results) :]]]
            outputs = [np.empty(spec.shape, spec.dtype) for spec in specs]
            coming = Packing([[contents_of(output)] for output in outputs])
            results = self._gpu.xp.empty(coming.nbytes, np.uint8)
            for target, spec, array in zip(coming.views(results), specs, arrays, strict=True):
                if spec.size:
                    self.primitives.store(target, spec, array)
            slot.download(coming, results)()
        finally:
            self.catch_up()
        program.schedule.explain(outputs[len(plan.results) :])
        return [contents_of(output) for output in outputs[: len(plan.results)]]

    def gradient(self, signature: Signature, count: int, inputs: list[Stack | None]) -> list[Stack]:
        xp = self._gpu.xp
        outputs = [xp.empty((count, *item.shape), item.dtype) for item in signature.results]
        outputs += [xp.empty(count, np.int32)] if OPS[signature.op].explain else []
        self._compute(signature, count, list(map(_bytes, inputs)), list(map(_bytes, outputs)))
        return outputs

    def rounded(self, a: Stack, dtype: DType) -> Stack:
        spec, memory = Spec(a.shape, dtype), self._gpu.xp.empty(2 * a.size, np.uint8)
        self.primitives.store(memory, spec, a)
        return self.primitives.load(memory, spec, dtypes.FLOAT32)

    def catch_up(self) -> None:
        self._gpu.event()()

    def _load(self, memory: Stack, spec: Spec) -> Stack:
        dtype = storage_dtype(spec.dtype)
        return self.primitives.load(memory, spec, dtype) if spec.size else self._gpu.xp.zeros(spec.shape, dtype)

    def _resident(self, slot: Slot, tensor: HeldTensor) -> Stack:
        if (memory := self.resident.get(tensor)) is None:
            # Sharing waits for the copy, which also frees the slot's buffers for the next.
            self._gpu.share(memory := slot.upload(Packing([[tensor.contents]])))
            self.resident[tensor] = memory
        return memory


def _bytes(array: Stack | None) -> Any:
    return None if array is None else array.reshape(-1).view(np.uint8)
