"""Runs programs for one worker: one upload, the launches and one download, of all that is not held."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_server.backends.base import HeldTensor, ProgramRun, Runner
from gradwire_server.backends.cuda.device import Device, diagnosing
from gradwire_server.backends.cuda.memory import DeviceMemory, Lease
from gradwire_server.backends.cuda.pointer import room_for
from gradwire_server.backends.cuda.program import CudaProgram, RunMemory
from gradwire_server.backends.cuda.slot import Packing, Slot


class _Queued(NamedTuple):
    """A run that the GPU may still be working on."""

    lease: Lease
    kept: object  # what must stay alive until it ends
    receive: Callable[[], None]


class CudaRunner:
    def __init__(self, device: Device, memory: DeviceMemory, new_slot: Callable[[], Slot], cpu: Runner | None) -> None:
        self._device = device
        self._memory = memory
        self._cpu = cpu
        self._slot = functools.cache(new_slot)  # made on demand: an idle worker pins no memory

    def run_program(self, run: ProgramRun) -> list[memoryview]:
        if isinstance(run.program, CudaProgram):
            return self._run(run.program, run, ())[0]
        assert self._cpu is not None
        return self._cpu.run_program(run)

    def run_and_hold(self, run: ProgramRun, hold: Sequence[int]) -> tuple[list[memoryview], dict[int, HeldTensor]]:
        if isinstance(run.program, CudaProgram):
            return self._run(run.program, run, hold)
        assert self._cpu is not None
        return self._cpu.run_and_hold(run, hold)

    def _run(
        self, program: CudaProgram, run: ProgramRun, hold: Sequence[int]
    ) -> tuple[list[memoryview], dict[int, HeldTensor]]:
        executable = program.executable
        items = run.items if executable.any_length else 1
        held_specs = {position: executable.outputs[position] for position in hold}
        sizes = [items * spec.nbytes for position, spec in enumerate(executable.outputs) if position not in held_specs]
        outputs = list(run.destinations) or [np.empty(nbytes, np.uint8).data for nbytes in sizes]
        faults = np.empty(executable.fault_bytes, np.uint8).data
        sent = [[] if isinstance(each, HeldTensor) else [each] for each in run.inputs]
        uploads, downloads = Packing([*sent, [program.constants]]), Packing([[each] for each in (*outputs, faults)])
        queued = self._memory.retrying(lambda: self._queue(program, run, hold, uploads, downloads))
        with diagnosing(self._device), self._using(queued.lease):
            queued.receive()
        held = self._memory.hold(queued.lease, list(held_specs.values())) if hold else []
        self._memory.release(queued.lease)
        executable.raise_for_faults(faults)
        return outputs, dict(zip(hold, held, strict=True))

    def _queue(
        self, program: CudaProgram, run: ProgramRun, hold: Sequence[int], uploads: Packing, downloads: Packing
    ) -> _Queued:
        """The constants are the last upload, and the block of faults is the last download."""
        slot, schedule = self._slot(), program.schedule(run.items)
        sizes = uploads.nbytes, downloads.nbytes, schedule.temporary_bytes
        held_inputs = {index: each for index, each in enumerate(run.inputs) if isinstance(each, HeldTensor)}
        held_sizes = [program.executable.outputs[position].nbytes for position in hold]
        lease = self._memory.lease(room_for(sizes), held_inputs.values(), run.check, schedule.plan_bytes, held_sizes)
        with self._using(lease):
            self._fill_copies(slot, lease)
            uploaded, results, temporaries = lease.memory.split(sizes)
            slot.upload(uploads, uploaded)
            *inputs, constants = uploads.views(uploaded)
            for index, tensor in held_inputs.items():
                inputs[index] = lease.copies[tensor].memory
            *outputs, faults = downloads.views(results)
            for position, room, nbytes in zip(hold, lease.results, held_sizes, strict=True):
                outputs.insert(position, room.part(0, nbytes))
            memory = RunMemory(inputs, outputs, constants, faults, temporaries)
            return _Queued(lease, schedule.queue(memory, run.check, run.stopwatch), slot.download(downloads, results))

    def _fill_copies(self, slot: Slot, lease: Lease) -> None:
        for tensor, copy in lease.copies.items():
            if not copy.filled:
                slot.upload(Packing([[tensor.contents()]]), copy.memory)
                self._device.event()()  # for other streams to read it, and for the slot's buffers to be free
                copy.filled = True

    @contextlib.contextmanager
    def _using(self, lease: Lease) -> Iterator[None]:
        """Makes our stream the current one. After a failure, it gives the lease back."""
        try:
            with self._slot().current():
                try:
                    yield
                except Exception:
                    self._device.event()()  # the stream may still be using the slot and the lease
                    raise
        except Exception:
            self._memory.release(lease)
            raise
