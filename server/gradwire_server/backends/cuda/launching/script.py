"""The one description of a program's run: the calls that it makes, with its loops kept as loops.

Every address in it is a register plus an offset. An address that moves with a loop has a register of its own, which
the loop advances. So 1,000 rows of 8 bytes at r1, in tiles of 300, become:

    r2 = r1
    3 times:  launch(kernel, 300, r2);  r2 += 2400
    launch(kernel, 100, r1 + 7200)
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias, cast

from gradwire_graph.ops.linalg import Matmul
from gradwire_proto.spec import Spec
from gradwire_server.backends.cuda import estimate
from gradwire_server.backends.cuda.code import Compiled
from gradwire_server.backends.cuda.device import Argument, Device, Function
from gradwire_server.backends.cuda.launching.recording import Registers, RoutineCall, recorded, recording, split
from gradwire_server.backends.cuda.library import Library
from gradwire_server.backends.cuda.pointer import Pointer
from gradwire_server.compiler.executable import (
    Address,
    Branch,
    Executable,
    KernelLaunch,
    Launch,
    LibraryCall,
    NestedCall,
    Repeat,
    Rows,
    Stage,
)

# After queueing this much work, the host waits for the GPU to finish what was queued before it. So the GPU always has
# work, but never so much that a call cannot be stopped.
SECONDS_PER_WAIT = 0.01


class KernelStart(NamedTuple):
    function: Function
    blocks: int
    arguments: Sequence[Argument]
    shared_bytes: int


class Fill(NamedTuple):
    """With zeros."""

    memory: Pointer


class PythonCall(NamedTuple):
    queue: Callable[..., None]
    pointers: Sequence[Pointer]


DeviceCall: TypeAlias = KernelStart | Fill | RoutineCall | PythonCall


class Calls(NamedTuple):
    """Those that one launch of the executable makes, on one tile."""

    launch: KernelLaunch | LibraryCall
    calls: Sequence[DeviceCall]
    seconds_each: float  # an estimate


class Cursor(NamedTuple):
    """A register that a loop sets to `first`, and advances by `step` after each turn."""

    register: int  # its placeholder
    first: int
    step: int


class Loop(NamedTuple):
    turns: int
    cursors: Sequence[Cursor]
    body: Sequence["Step"]


class Choice(NamedTuple):
    condition: Pointer  # of a bool
    if_true: Sequence["Step"]
    if_false: Sequence["Step"]


Step: TypeAlias = Calls | Loop | Choice


class RecordingDevice:
    """A device as the library's routines see it. Its launches and fills can be recorded, as the bindings' calls can."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._device, name)

    def launch(self, function: Function, blocks: int, arguments: Sequence[Argument], shared_bytes: int = 0) -> None:
        if not recorded(KernelStart(function, blocks, arguments, shared_bytes)):
            self._device.launch(function, blocks, arguments, shared_bytes)

    def zero(self, memory: Pointer) -> None:
        if not recorded(Fill(memory)):
            self._device.zero(memory)


class _Cursors:
    """Those of one loop. Values that start from one register and move alike share a cursor."""

    def __init__(self, registers: Registers) -> None:
        self._registers = registers
        self._placeholders: dict[tuple[int, int], int] = {}

    def moving(self, first: int, step: int) -> int:
        """The placeholder for `first + step * turn`."""
        if not step:
            return first
        offset = split(first)[1]
        if (key := (first - offset, step)) not in self._placeholders:
            self._placeholders[key] = self._registers.new()
        return self._placeholders[key] + offset

    def loop(self, turns: int, body: Sequence[Step]) -> Iterator[Loop]:
        """One that does nothing is left out, since a run can be stopped only after a call."""
        if turns and body:
            yield Loop(turns, [Cursor(each, *key) for key, each in self._placeholders.items()], body)


class _Tile(NamedTuple):
    """The rows that some launches are on. With `cursors`, it is each full tile of a stage in turn."""

    blocks: Sequence[int]  # where each of the executable's starts
    before: int = 0
    inside: int = 0
    share: float = 1  # of its stage's work
    cursors: _Cursors | None = None

    def pointer(self, address: Address) -> Pointer:
        buffer, offset, per_row = address
        start = self.blocks[buffer.block] + buffer.offset
        return Pointer(start, buffer.nbytes, self._moving(start + offset + per_row * self.before, per_row) - start)

    def integer(self, value: int | Rows) -> int:
        return self._moving(value.at(self.before, self.inside), value.before) if isinstance(value, Rows) else value

    def _moving(self, first: int, per_row: int) -> int:
        return self.cursors.moving(first, per_row * self.inside) if self.cursors else first


@dataclass
class ScriptWriter:
    registers: Registers
    library: Library
    compiled: Mapping[int, Compiled]  # by the kernel's id
    multiprocessors: int
    workspace: Pointer
    partials: Pointer
    arrivals: Pointer
    # What cuFFT will allocate for each distinct routine that has been written.
    plan_bytes: dict[Hashable, int] = field(default_factory=dict)

    def steps(self, executable: Executable, blocks: Sequence[int]) -> list[Step]:
        return [step for stage in executable.stages for step in self._stage(stage, blocks)]

    def _stage(self, stage: Stage, blocks: Sequence[int]) -> Iterator[Step]:
        assert stage.parts == 1, "the GPU's target has one thread"
        yield from self._launches(stage.setup, _Tile(blocks, 0, stage.tile))
        if not stage.rows:
            yield from self._launches(stage.launches, _Tile(blocks))
            return
        full_tiles, rest = divmod(stage.rows, stage.tile)
        each = _Tile(blocks, 0, stage.tile, stage.tile / stage.rows, cursors := _Cursors(self.registers))
        yield from cursors.loop(full_tiles, list(self._launches(stage.launches, each)))
        if rest:
            yield from self._launches(stage.launches, _Tile(blocks, stage.rows - rest, rest, rest / stage.rows))

    def _launches(self, launches: Sequence[Launch], tile: _Tile) -> Iterator[Step]:
        for launch in launches:
            match launch:
                case KernelLaunch():
                    yield self._kernel(launch, tile)
                case LibraryCall():
                    yield self._library_call(launch, tile)
                case Repeat(turns, calls):
                    cursors = _Cursors(self.registers)
                    body = [step for call in calls for step in self._call(call, tile, cursors)]
                    yield from cursors.loop(turns, body)
                case Branch(condition):
                    ways = (self._call(call, tile, None) for call in launch.calls)
                    yield Choice(tile.pointer(condition), *ways)

    def _call(self, call: NestedCall, tile: _Tile, turns: _Cursors | None) -> list[Step]:
        each_turn = _Tile(tile.blocks, inside=1, cursors=turns)  # a turn counts as one row
        return self.steps(call.executable, [each_turn.pointer(block).address for block in call.blocks])

    def _kernel(self, launch: KernelLaunch, tile: _Tile) -> Calls:
        function, loops = self.compiled[id(launch.kernel)]
        arguments: list[Any] = [
            tile.pointer(each) if isinstance(each, Address) else tile.integer(cast("int | Rows", each))
            for each in launch.arguments
        ]
        grid = loops.grid(function.wave, arguments)
        if loops.reduced:
            arguments += [*grid.arguments, self.partials, self.arrivals]
        seconds = estimate.kernel_seconds(tile.share * launch.work, grid, self.multiprocessors)
        return Calls(launch, [KernelStart(function, grid.blocks, arguments, grid.shared_bytes)], seconds)

    def _library_call(self, call: LibraryCall, tile: _Tile) -> Calls:
        calls = self._routine(call, tile)
        seconds = estimate.library_seconds(call, tile.inside, tile.share * call.work, self.multiprocessors)
        return Calls(call, calls, seconds / len(calls))

    def _routine(self, call: LibraryCall, tile: _Tile) -> list[DeviceCall]:
        arrays = call.inputs + call.outputs
        specs = [Spec(list(map(tile.integer, array.shape)), array.dtype) for array in arrays]
        pointers = [tile.pointer(array.address) for array in arrays]
        if isinstance(call.op, Matmul):
            with recording(self.registers) as calls:
                self.library.multiply(specs, [array.strides for array in arrays], pointers, self.workspace)
            return calls
        routine = self.library.plan(call.op, specs)
        pointers = [pointer.part(0, spec.nbytes) for pointer, spec in zip(pointers, specs, strict=True)]
        pointers += self.workspace.split(routine.temporaries)
        self.plan_bytes[call.op, *specs] = routine.plan_bytes
        if routine.in_python:
            return [PythonCall(routine.queue, pointers)]
        with recording(self.registers) as calls:
            routine.queue(*pointers)
        return calls


def calls_in(steps: Sequence[Step]) -> Iterator[DeviceCall]:
    """Each one once, with those inside loops and branches."""
    for step in steps:
        if isinstance(step, Calls):
            yield from step.calls
        else:
            yield from calls_in(step.body if isinstance(step, Loop) else [*step.if_true, *step.if_false])
