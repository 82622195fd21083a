"""Runs programs for one worker: an upload of all that is not held, the launches, and one download."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_proto.dtypes import Contents
from gradwire_server.backends.base import HeldTensor, ProgramRun, Runner
from gradwire_server.backends.cuda.device import Device, diagnosing
from gradwire_server.backends.cuda.memory import DeviceMemory, Lease
from gradwire_server.backends.cuda.pointer import room_for
from gradwire_server.backends.cuda.program import CudaProgram, RunMemory
from gradwire_server.backends.cuda.slot import Packing, Slot
from gradwire_server.backends.stopwatch import Stopwatch


class _Queued(NamedTuple):
    """A run that the GPU may still be working on."""

    program: CudaProgram  # its code must stay loaded until the end
    kept: object  # and so must what queueing it gave
    slot: Slot
    lease: Lease
    receive: Callable[[], None]


class CudaRunner:
    def __init__(
        self,
        device: Device,
        memory: DeviceMemory,
        new_slot: Callable[[], Slot],
        cpu: Runner | None,
    ) -> None:
        self._device = device
        self._memory = memory
        self._cpu = cpu
        self._new_slot = new_slot
        self._free: deque[Slot] = deque()  # made on demand: an idle worker pins no memory

    def run_program(self, run: ProgramRun) -> list[memoryview]:
        program = run.program
        if not isinstance(program, CudaProgram):
            assert self._cpu is not None
            return self._cpu.run_program(run)
        executable = program.executable
        outputs = list(run.destinations) or [np.empty(spec.nbytes, np.uint8).data for spec in executable.outputs]
        outputs.append(np.empty(executable.fault_bytes, np.uint8).data)
        inputs = [[] if index in run.held else [contents] for index, contents in enumerate(run.inputs)]
        self._finish(self._queue(program, inputs, run.held, outputs, run.check, run.stopwatch))
        executable.raise_for_faults(outputs.pop())
        return outputs

    def _queue(
        self,
        program: CudaProgram,
        inputs: Sequence[Sequence[Contents]],
        held: Mapping[int, HeldTensor],
        outputs: Sequence[Contents],
        check: Callable[[], None],
        stopwatch: Stopwatch | None = None,
    ) -> _Queued:
        """Each input is the pieces to join, or none if it is held. The block of faults is the last output."""
        uploads, downloads = Packing([*inputs, [program.constants]]), Packing([[each] for each in outputs])
        sizes = uploads.nbytes, downloads.nbytes, program.temporary_bytes

        def queue(slot: Slot, lease: Lease) -> _Queued:
            self._fill_copies(slot, lease)
            uploaded, results, temporaries = lease.memory.split(sizes)
            slot.upload(uploads, uploaded)
            *arguments, constants = uploads.views(uploaded)
            for index, tensor in held.items():
                arguments[index] = lease.copies[tensor].memory
            *targets, faults = downloads.views(results)
            kept = program.queue(RunMemory(arguments, targets, constants, faults, temporaries), check, stopwatch)
            return _Queued(program, kept, slot, lease, slot.download(downloads, results))

        def attempt() -> _Queued:
            if not self._free:
                self._free.append(self._new_slot())
            lease = self._memory.lease(room_for(sizes), held.values(), check, program.plan_bytes)
            with self._using(slot := self._free.pop(), lease):
                return queue(slot, lease)

        return self._memory.retrying(attempt)

    def _fill_copies(self, slot: Slot, lease: Lease) -> None:
        for tensor, copy in lease.copies.items():
            if not copy.filled:
                slot.upload(Packing([[tensor.contents]]), copy.memory)
                self._device.event()()  # for other streams to read it, and for the slot's buffers to be free
                copy.filled = True

    def _finish(self, queued: _Queued) -> None:
        with diagnosing(self._device), self._using(queued.slot, queued.lease):
            queued.receive()
        self._give_back(queued.slot, queued.lease)

    def _give_back(self, slot: Slot, lease: Lease) -> None:
        self._free.append(slot)
        self._memory.release(lease)

    @contextlib.contextmanager
    def _using(self, slot: Slot, lease: Lease) -> Iterator[None]:
        try:
            with slot.current():
                try:
                    yield
                except Exception:
                    self._device.event()()  # the stream may still be using the slot and the lease
                    raise
        except Exception:
            self._give_back(slot, lease)
            raise
