"""An executable with its kernels loaded, which queues its launches on the current stream."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradwire_graph.ops.linalg import Matmul
from gradwire_proto.dtypes import Array
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda.code import Compiled, Generated, length_of
from gradwire_server.backends.cuda.device import Device
from gradwire_server.backends.cuda.library import Library, borrowed_bytes
from gradwire_server.backends.cuda.pointer import Pointer, room_for
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.compiler.executable import (
    Address,
    Branch,
    Call,
    Executable,
    KernelLaunch,
    Launch,
    LibraryCall,
    Repeat,
    Rows,
    Stage,
)
from gradwire_server.compiler.kernel import Kernel

_OBJECT_BYTES = 128  # what Python's objects take for each launch or argument of an executable, or half an instruction
_COUNTER_BYTES = 4
# The host lets no more work than this run ahead of it, some tens of milliseconds, so that a run can be stopped.
_WORK_PER_WAIT = 1 << 35
_LAUNCHES_PER_CHECK = 64


class RunMemory(NamedTuple):
    """Where a run's arrays are. The constants must hold the program's."""

    inputs: Sequence[Pointer]
    outputs: Sequence[Pointer]
    constants: Pointer
    faults: Pointer
    temporaries: Pointer


class CudaProgram:
    def __init__(self, device: Device, library: Library, generated: Generated, executable: Executable) -> None:
        self.executable = executable
        self.device, self.library = device, library
        self._flags = threading.local()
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

        self.borrowed_bytes = max([borrowed_bytes(x) for x in launches if isinstance(x, LibraryCall)], default=0)
        self.peak_bytes = self.temporary_bytes + self.borrowed_bytes + len(self.constants) + executable.fault_bytes
        objects = sum(1 + len(each.arguments) if isinstance(each, KernelLaunch) else 16 for each in launches)
        self.nbytes = _OBJECT_BYTES * (16 + objects + 2 * sum(map(length_of, kernels.values())))
        self.nbytes += 2 * len(self.constants) + sum(build.nbytes for build in self._builds)

    def flag(self) -> Array:
        """A pinned byte for this thread. It is kept, since freeing one waits for the whole device."""
        if not hasattr(self._flags, "byte"):
            self._flags.byte = self.device.pinned(1)
        return self._flags.byte[:]  # type: ignore[no-any-return]

    def queue(
        self, memory: RunMemory, check: Callable[[], None] = lambda: None, stopwatch: Stopwatch | None = None
    ) -> None:
        run = _Run(self, memory, check, stopwatch)
        for stage in self.executable.stages:
            run.stage(stage)


def kernels_of(executable: Executable) -> dict[int, Kernel]:
    """By their ids. Hashing a kernel reads all of it, which is too slow to do for each launch."""
    return {id(each.kernel): each.kernel for each in executable.launches() if isinstance(each, KernelLaunch)}


class _Run:
    def __init__(
        self, program: CudaProgram, memory: RunMemory, check: Callable[[], None], stopwatch: Stopwatch | None
    ) -> None:
        self._device, self._library, self._compiled = program.device, program.library, program.compiled
        self._check, self._flag, self._stopwatch = check, program.flag, stopwatch
        constants, self._arrivals = memory.constants.split(program.constant_sizes)
        arena, scratch, self._workspace, self._partials = memory.temporaries.split(program.temporary_sizes)
        blocks = arena, scratch, constants, memory.faults, *memory.inputs, *memory.outputs
        self._starts = [block.address for block in blocks]
        self._before = self._inside = 0  # the rows before the tile in hand, and in it
        self._launches = itertools.count(1)
        self._work_ahead = 0
        self._passed_last_mark: Callable[[], None] = lambda: None

    def stage(self, stage: Stage) -> None:
        assert stage.parts == 1, "the GPU's target has one thread"
        self._before, self._inside = 0, stage.tile
        self._launch_all(stage.setup)
        tiles = range(0, stage.rows, stage.tile) if stage.rows else [0]
        for before in tiles:
            self._before, self._inside = before, min(stage.tile, stage.rows - before)
            self._launch_all(stage.launches)
            self._keep_pace(stage.work // len(tiles))

    def _keep_pace(self, work: int) -> None:
        """Waits for the mark before the last, so that the GPU still has work while the host wakes up."""
        self._work_ahead += work
        if self._work_ahead >= _WORK_PER_WAIT:
            wait, self._passed_last_mark, self._work_ahead = self._passed_last_mark, self._device.event(), 0
            wait()
            self._check()

    def _launch_all(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            if isinstance(launch, KernelLaunch | LibraryCall):
                if self._stopwatch:
                    self._timed(launch, self._stopwatch)
                else:
                    self._queue(launch)
            elif isinstance(launch, Repeat):
                for turn in range(launch.turns):
                    for call in launch.calls:
                        self._enter(call, turn)
            else:
                self._enter(launch.if_true if self._is_true(launch) else launch.if_false, 0)
            if next(self._launches) % _LAUNCHES_PER_CHECK == 0:
                self._check()

    def _queue(self, launch: KernelLaunch | LibraryCall) -> None:
        if isinstance(launch, KernelLaunch):
            self._launch(self._compiled[id(launch.kernel)], launch)
        else:
            self._call(launch)

    def _timed(self, launch: KernelLaunch | LibraryCall, stopwatch: Stopwatch) -> None:
        """The host waits on both sides, so each time includes that of launching."""
        self._device.event()()
        with stopwatch.timing(launch):
            self._queue(launch)
            self._device.event()()

    def _enter(self, call: Call, turn: int) -> None:
        outer = self._starts
        self._starts = [outer[each.block] + each.offset + offset + turn * step for each, offset, step in call.blocks]
        for stage in call.executable.stages:
            self.stage(stage)
        self._starts, self._before = outer, 0

    def _is_true(self, branch: Branch) -> bool:
        """The host must wait for the GPU to learn which way to go."""
        self._device.download(flag := self._flag(), self._pointer(branch.condition))
        self._device.event()()
        return bool(flag[0])

    def _launch(self, compiled: Compiled, launch: KernelLaunch) -> None:
        function, loops = compiled
        arguments: list[Any] = [
            self._pointer(each) if isinstance(each, Address) else self._integer(each) for each in launch.arguments
        ]
        grid = loops.grid(function.wave, arguments)
        if loops.reduced:
            arguments += [*grid.arguments, self._partials, self._arrivals]
        self._device.launch(function, grid.blocks, arguments, grid.shared_bytes)

    def _call(self, call: LibraryCall) -> None:
        arrays = call.inputs + call.outputs
        specs = [Spec(list(map(self._integer, array.shape)), array.dtype) for array in arrays]
        pointers = [self._pointer(array.address) for array in arrays]
        if isinstance(call.op, Matmul):
            self._library.multiply(specs, [array.strides for array in arrays], pointers, self._workspace)
            return
        routine = self._library.plan(call.op, specs)
        stacks = [pointer.part(0, spec.nbytes) for pointer, spec in zip(pointers, specs, strict=True)]
        routine.queue(*stacks, *self._workspace.split(routine.temporaries))

    def _pointer(self, address: Address) -> Pointer:
        buffer, offset, per_row = address
        return Pointer(self._starts[buffer.block] + buffer.offset, buffer.nbytes, offset + per_row * self._before)

    def _integer(self, value: int | Rows) -> int:
        if isinstance(value, Rows):
            return value.constant + value.before * self._before + value.inside * self._inside
        return value
