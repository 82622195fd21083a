"""An executable with its kernels loaded, which queues its launches on the current stream."""

import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradwire_server.backends.cuda.code import Generated, length_of
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.launching.one_by_one import Flag, Run
from gradwire_server.backends.cuda.launching.recording import Registers
from gradwire_server.backends.cuda.launching.script import ScriptWriter, Step, calls_in
from gradwire_server.backends.cuda.launching.table import Table
from gradwire_server.backends.cuda.library import Library, borrowed_bytes
from gradwire_server.backends.cuda.pointer import Pointer, room_for
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.compiler.executable import Executable, KernelLaunch, LibraryCall
from gradwire_server.compiler.kernel import Kernel

_OBJECT_BYTES = 128  # what Python's objects take for each launch or argument of an executable, or half an instruction
_COUNTER_BYTES = 4


class RunMemory(NamedTuple):
    """Where a run's arrays are. The constants must hold the program's."""

    inputs: Sequence[Pointer]
    outputs: Sequence[Pointer]
    constants: Pointer
    faults: Pointer
    temporaries: Pointer


class CudaProgram:
    def __init__(
        self,
        device: Device,
        library: Library,
        generated: Generated,
        flag: Flag,
        executable: Executable,
        *,
        native: bool,
    ) -> None:
        """Unless `native`, Python queues each launch."""
        self.executable = executable
        self._device, self._flag = device, flag
        launches, kernels = list(executable.launches()), kernels_of(executable)
        builds = generated.get(dict.fromkeys(kernels.values()))
        self._builds = set(builds.values())
        self.compiled = {key: builds[kernel].kernels[kernel] for key, kernel in kernels.items()}

        # A reduction counts the blocks that have ended, from zero. Its counters go up with the constants.
        reductions = [each for each in self.compiled.values() if each.loops.reduced]
        counters = _COUNTER_BYTES * max((function.wave for function, _ in reductions), default=0)
        self.constant_sizes = len(executable.constants), counters
        self.constants = executable.constants.ljust(room_for(self.constant_sizes), b"\0")
        partials = max((loops.partial_bytes(function.wave) for function, loops in reductions), default=0)
        self.temporary_sizes = executable.arena_bytes, executable.scratch_bytes, executable.workspace_bytes, partials
        self.temporary_bytes = room_for(self.temporary_sizes)

        self._registers = Registers()
        self.script, self.plan_bytes = self._write_script(library)
        self._table = Table(self.script, self._registers, device.driver, flag) if native else None

        borrowed = max([borrowed_bytes(each) for each in launches if isinstance(each, LibraryCall)], default=0)
        self.peak_bytes = self.temporary_bytes + len(self.constants) + executable.fault_bytes
        self.peak_bytes += borrowed + self.plan_bytes
        objects = sum(1 + len(each.arguments) if isinstance(each, KernelLaunch) else 16 for each in launches)
        objects += sum(4 + len(getattr(call, "arguments", ())) for call in calls_in(self.script))
        self.nbytes = _OBJECT_BYTES * (16 + objects + 2 * sum(map(length_of, kernels.values())))
        self.nbytes += 2 * len(self.constants) + sum(build.nbytes for build in self._builds)
        self.nbytes += self._table.nbytes if self._table else 0

    def peak_bytes_for(self, items: int) -> int:
        return self.peak_bytes

    def queue(
        self, memory: RunMemory, check: Callable[[], None] = lambda: None, stopwatch: Stopwatch | None = None
    ) -> object:
        """It gives what must be kept until the GPU has finished the run, such as cuFFT's plans."""
        given = memory.constants, memory.temporaries, memory.faults, *memory.inputs, *memory.outputs
        values = self._registers.at_start([pointer.address for pointer in given])
        registers = array.array("q", values)
        run = Run(self._device, self._flag, registers, check, stopwatch)
        if self._table and not stopwatch:
            self._table.walk(registers, run.make, check)
        else:
            run.follow(self.script)
        return values

    def _write_script(self, library: Library) -> tuple[list[Step], int]:
        """With the bytes of its cuFFT plans. Its first registers are those that `queue` gives."""
        executable, new = self.executable, self._registers.new
        constants, arrivals = Pointer(new(), len(self.constants)).split(self.constant_sizes)
        arena, scratch, workspace, partials = Pointer(new(), self.temporary_bytes).split(self.temporary_sizes)
        faults, arrays = new(), [new() for _ in (*executable.inputs, *executable.outputs)]
        writer = ScriptWriter(
            self._registers, library, self.compiled, self._device.multiprocessors, workspace, partials, arrivals
        )
        steps = writer.steps(executable, [arena.address, scratch.address, constants.address, faults, *arrays])
        return steps, sum(writer.plan_bytes.values())


def kernels_of(executable: Executable) -> dict[int, Kernel]:
    """By their ids. Hashing a kernel reads all of it, which is too slow to do for each launch."""
    return {id(each.kernel): each.kernel for each in executable.launches() if isinstance(each, KernelLaunch)}
