"""Loads the compiler's executables as machine code, and runs them."""

import array
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from gradwire_proto.dtypes import Contents
from gradwire_proto.errors import TooLargeError
from gradwire_server import host
from gradwire_server.backends.cpu import routines
from gradwire_server.backends.cpu.arenas import Arena, Arenas
from gradwire_server.backends.cpu.codegen.cache import CodeCache, length_of
from gradwire_server.backends.cpu.codegen.processor import Processor, host_processor
from gradwire_server.backends.cpu.library import two_sided
from gradwire_server.backends.cpu.pauses import with_pauses
from gradwire_server.backends.cpu.pool import Pool
from gradwire_server.backends.cpu.stages import Code, PackedStage, Run
from gradwire_server.backends.stopwatch import Stopwatch
from gradwire_server.compiler.executable import (
    Address,
    Branch,
    Executable,
    KernelLaunch,
    Launch,
    LibraryCall,
    Repeat,
    Target,
    aligned,
)

# The most instructions that a program's distinct kernels may have. So many take some tens of seconds to compile.
MAX_INSTRUCTIONS = 250_000
# The most working memory that is kept between runs, unless the machine is small.
_IDLE_BYTES = 256 << 20
# What Python's objects take for each launch or argument of an executable, or half an instruction.
_OBJECT_BYTES = 128


class Loader:
    def __init__(self, pool: Pool, cache_bytes: int, processor: Processor | None = None) -> None:
        self.pool = pool
        self.processor = processor or host_processor()
        self.code = CodeCache(self.processor, cache_bytes)
        self.arenas = Arenas(min(_IDLE_BYTES, host.usable_memory() // 32))
        self.target = Target(
            threads=pool.threads,
            tile_bytes=host.core_cache_bytes() // 2,
            cached=True,
            literal_size=16,
            unrolled_order=16,
            sandwich_order=two_sided.MIN_SANDWICH_ORDER,
            wide_sums=True,
            mixed_reductions=True,
            workspace=lambda op, specs: routines.workspace(op, specs, pool.threads),
        )

    def load(self, executable: Executable) -> "CpuProgram":
        return CpuProgram(self, executable)


class CpuProgram:
    """It may run on several threads at once."""

    def __init__(self, loader: Loader, executable: Executable, stopwatch: Stopwatch | None = None) -> None:
        self.executable = executable
        self._pool, self._arenas = loader.pool, loader.arenas
        launches = list(executable.launches())
        # Hashing a kernel reads all of it, so it is done once for each object and not for each launch.
        kernels = {id(launch.kernel): launch.kernel for launch in launches if isinstance(launch, KernelLaunch)}
        distinct = dict.fromkeys(kernels.values())
        if (length := sum(map(length_of, distinct))) > MAX_INSTRUCTIONS:
            raise TooLargeError(
                f"the function compiles to {length:,} instructions in distinct kernels, and the limit is "
                f"{MAX_INSTRUCTIONS:,}; write repeated steps as operations on whole arrays"
            )
        compiled = loader.code.get(distinct)
        addresses = {key: compiled[kernel].address for key, kernel in kernels.items()}
        self._code = {each.code for each in compiled.values()}
        code = Code(lambda kernel: addresses[id(kernel)], loader.processor, stopwatch)
        self._stages = [PackedStage(stage, code) for stage in executable.stages]
        self._constants = _copied(executable.constants)
        self._library_blocks = {
            address.buffer.block
            for stage in executable.stages
            for launch in stage.launches
            for address in _given_to_libraries(launch)
        }

        # A run's working memory is one allocation: the arena, faults, the walker's frames and scratch memory.
        scratch = max([stage.scratch_bytes for stage in self._stages], default=0)
        frames = max([stage.frame_bytes for stage in self._stages], default=0)
        sizes = executable.arena_bytes, executable.fault_bytes, frames, scratch
        self._ends = list(itertools.accumulate(map(aligned, sizes)))
        self.peak_bytes = self._ends[-1] + executable.workspace_bytes + len(executable.constants)
        arguments = sum(len(each.arguments) if isinstance(each, KernelLaunch) else 16 for each in launches)
        objects = arguments + len(launches) + 2 * sum(map(length_of, kernels.values()))
        self.nbytes = _OBJECT_BYTES * objects + 2 * len(executable.constants)
        self.nbytes += sum(each.nbytes for each in self._code) + sum(stage.nbytes for stage in self._stages)

    def peak_bytes_for(self, items: int) -> int:
        return self.executable.share_for(items, self.peak_bytes)

    def run(
        self,
        inputs: Sequence[Contents],
        check: Callable[[], None],
        pool: Pool | None = None,
        destinations: Sequence[memoryview] = (),
        items: int = 1,
    ) -> list[memoryview]:
        """Its outputs, which are in `destinations` if there are any."""
        executable, (faults, frames, scratch, end) = self.executable, self._ends
        if executable.any_length:
            end = scratch + max([stage.scratch_bytes_for(items) for stage in self._stages])
        arena = self._arenas.take(end)
        try:
            memory, start = arena.memory, arena.address
            codes = memory[faults : faults + executable.fault_bytes]
            codes[:] = bytes(len(codes))
            blocks: list[Contents] = [memory, memory[scratch:], self._constants.memory, codes]
            addresses = array.array("q", (0, start, start + scratch, self._constants.address, start + faults))
            counts = [items if each else 1 for each in executable.stacked] or [1] * len(inputs)
            for spec, count, contents in zip(executable.inputs, counts, inputs, strict=True):
                # Counting the elements also makes sure that the kernels will find them all there.
                address = np.frombuffer(contents, np.uint8, count * spec.nbytes).ctypes.data
                if address % spec.dtype.alignment and len(blocks) in self._library_blocks:
                    copy = _copied(contents)  # kernels read at any alignment, but BLAS does not
                    address, contents = copy.address, copy.memory
                blocks.append(contents)
                addresses.append(address)
            outputs = [*map(Arena.over, destinations)] or [Arena(items * spec.nbytes) for spec in executable.outputs]
            for output in outputs:
                blocks.append(output.memory)
                addresses.append(output.address)

            run = Run(pool or self._pool, with_pauses(check), blocks, addresses, start + frames, items)
            for stage in self._stages:
                stage.run(run)
            if codes:
                executable.raise_for_faults(codes)
            return [output.memory for output in outputs]
        finally:
            self._arenas.give_back(arena)


def _given_to_libraries(launch: Launch) -> list[Address]:
    """Those that it may be."""
    if isinstance(launch, Repeat | Branch):
        return [address for call in launch.calls for address in call.blocks]
    return [ref.address for ref in launch.inputs] if isinstance(launch, LibraryCall) else []


def _copied(contents: Contents) -> Arena:
    source = memoryview(contents).cast("B")
    copy = Arena(len(source))
    copy.memory[:] = source
    return copy
