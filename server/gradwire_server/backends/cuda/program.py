"""An executable with its kernels loaded, and the schedule by which a run queues them on the current stream."""

import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gradwire_graph.ops.linalg import Matmul
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import Generated, length_of
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.launching.one_by_one import Flag, Run
from gradwire_server.backends.cuda.launching.recording import Registers
from gradwire_server.backends.cuda.launching.script import ScriptWriter, calls_in
from gradwire_server.backends.cuda.launching.table import Table
from gradwire_server.backends.cuda.library import Library, borrowed_bytes
from gradwire_server.backends.cuda.pointer import Pointer, room_for
from gradwire_server.backends.cuda.stacks import for_length
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.cache import Cache
from gradwire_server.compiler.executable import Executable, KernelLaunch, LibraryCall
from gradwire_server.compiler.kernel import Kernel

_OBJECT_BYTES = 128  # what Python's objects take for each launch or argument of an executable, or half an instruction
_COUNTER_BYTES = 4
_KEPT_LENGTHS = 16  # about so many schedules are kept, for a stack of any length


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
        self.device, self.library, self.flag, self.native = device, library, flag, native
        launches, kernels = list(executable.launches()), kernels_of(executable)
        builds = generated.get(dict.fromkeys(kernels.values()))
        self._builds = set(builds.values())
        self.compiled = {key: builds[kernel].kernels[kernel] for key, kernel in kernels.items()}

        # A reduction counts the blocks that have ended, from zero. Its counters go up with the constants.
        reductions = [each for each in self.compiled.values() if each.loops.reduced]
        counters = _COUNTER_BYTES * max((function.wave for function, _ in reductions), default=0)
        self.constant_sizes = len(executable.constants), counters
        self.constants = executable.constants.ljust(room_for(self.constant_sizes), b"\0")
        self.partial_bytes = max((loops.partial_bytes(function.wave) for function, loops in reductions), default=0)

        self._for_one = Schedule(self, 1)
        self._for_more = Cache[int, Schedule](_KEPT_LENGTHS * self._for_one.nbytes if executable.any_length else 0)
        self.peak_bytes = self._peak_bytes()
        objects = sum(1 + len(each.arguments) if isinstance(each, KernelLaunch) else 16 for each in launches)
        self.nbytes = _OBJECT_BYTES * (16 + objects + 2 * sum(map(length_of, kernels.values())))
        self.nbytes += 2 * len(self.constants) + sum(build.nbytes for build in self._builds)
        self.nbytes += self._for_one.nbytes + self._for_more.capacity

    def peak_bytes_for(self, items: int) -> int:
        return self.executable.share_for(items, self.peak_bytes)

    def schedule(self, items: int = 1) -> "Schedule":
        """For a run of so many items. Only the grids and the library's calls depend on that, so it builds no code."""
        if items == 1 or not self.executable.any_length:
            return self._for_one
        if (schedule := self._for_more.get(items)) is None:
            schedule = Schedule(self, items)
            self._for_more.put(items, schedule, schedule.nbytes)
        return schedule

    def _peak_bytes(self) -> int:
        """A stack takes the most once it fills a tile."""
        executable, temporaries, plans = self.executable, self._for_one.temporary_bytes, self._for_one.plan_bytes
        if executable.any_length:
            executable = for_length(executable, executable.stages[-1].tile)
            temporaries += executable.workspace_bytes
            calls = [(call.op, specs) for call, specs in _library_calls(executable) if not isinstance(call.op, Matmul)]
            plans = sum(self.library.plan(op, specs).plan_bytes for op, specs in calls)
        borrowed = max([borrowed_bytes(x) for x in executable.launches() if isinstance(x, LibraryCall)], default=0)
        return temporaries + plans + borrowed + len(self.constants) + executable.fault_bytes


class Schedule:
    """The script of a run, and the memory that it needs. Any number of threads may queue it at once."""

    def __init__(self, program: CudaProgram, items: int) -> None:
        device, executable = program.device, for_length(program.executable, items)
        self.executable, self._device, self._flag = executable, device, program.flag
        workspace_bytes = executable.workspace_bytes
        if program.executable.any_length:
            workspace_bytes = max(_workspaces(executable, program.library), default=0)
        sizes = executable.arena_bytes, executable.scratch_bytes, workspace_bytes, program.partial_bytes
        self.temporary_bytes = room_for(sizes)

        # The first registers are those that `queue` fills.
        self._registers = registers = Registers()
        constants, arrivals = Pointer(registers.new(), len(program.constants)).split(program.constant_sizes)
        arena, scratch, workspace, partials = Pointer(registers.new(), self.temporary_bytes).split(sizes)
        faults, arrays = registers.new(), [registers.new() for _ in (*executable.inputs, *executable.outputs)]
        writer = ScriptWriter(
            registers, program.library, program.compiled, device.multiprocessors, workspace, partials, arrivals
        )
        self.script = writer.steps(executable, [arena.address, scratch.address, constants.address, faults, *arrays])
        self.plan_bytes = sum(writer.plan_bytes.values())
        self._table = Table(self.script, registers, device.driver, self._flag) if program.native else None

        objects = sum(4 + len(getattr(call, "arguments", ())) for call in calls_in(self.script))
        self.nbytes = _OBJECT_BYTES * (8 + objects) + (self._table.nbytes if self._table else 0)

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


def kernels_of(executable: Executable) -> dict[int, Kernel]:
    """By their ids. Hashing a kernel reads all of it, which is too slow to do for each launch."""
    return {id(each.kernel): each.kernel for each in executable.launches() if isinstance(each, KernelLaunch)}


def _library_calls(executable: Executable) -> Iterator[tuple[LibraryCall, list[Spec]]]:
    """Of a stack's stages, which have no loops. Each comes with its specs in a whole tile, and in a short last one."""
    for stage in executable.stages:
        lengths = {stage.tile, stage.rows % stage.tile or stage.tile} if stage.rows else {0}
        for call in stage.launches:
            for rows in lengths if isinstance(call, LibraryCall) else ():
                assert isinstance(call, LibraryCall)
                yield call, [Spec(each.shape_for(rows), each.dtype) for each in call.inputs + call.outputs]


def _workspaces(executable: Executable, library: Library) -> Iterator[int]:
    """A routine may take a few items in another way than many, and need more for them."""
    return (library.workspace(call.op, specs) for call, specs in _library_calls(executable))
