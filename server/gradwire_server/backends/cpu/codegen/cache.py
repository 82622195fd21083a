"""Keeps the machine code of recent kernels, up to a limit in bytes."""

import threading
import weakref
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from gradwire_server.backends.cpu.codegen.ir import Module
from gradwire_server.backends.cpu.codegen.jit import MachineCode
from gradwire_server.backends.cpu.codegen.loops import write_kernel
from gradwire_server.backends.cpu.codegen.processor import Processor
from gradwire_server.cache import Cache
from gradwire_server.compiler.kernel import Kernel

# Kernels are compiled together, up to about this many instructions. That bounds LLVM's memory, and the time for which
# it holds the lock that all compilation in the process shares.
_MODULE_INSTRUCTIONS = 4000
# What Python's objects take for each instruction, operand and output of a kernel that is kept as a key.
_KEY_BYTES = 256


class Compiled(NamedTuple):
    address: int
    code: MachineCode  # the address is good for as long as this is held


@dataclass(frozen=True, eq=False)
class _Build:
    """Kernels that were compiled together. They share their memory, so they are evicted together too."""

    kernels: dict[Kernel, Compiled]


class CodeCache:
    def __init__(self, processor: Processor, limit_bytes: int) -> None:
        self.compiled = 0  # how many kernels have ever been compiled
        self._processor = processor
        self._recent = Cache[_Build, _Build](limit_bytes)
        self._builds = weakref.WeakValueDictionary[Kernel, _Build]()  # an index of the recent ones
        self._lock = threading.Lock()  # never held while compiling

    @property
    def nbytes(self) -> int:
        return self._recent.nbytes

    def get(self, kernels: Collection[Kernel]) -> dict[Kernel, Compiled]:
        with self._lock:
            builds = {kernel: build for kernel in kernels if (build := self._builds.get(kernel))}
        for build in set(builds.values()):
            self._recent.get(build)  # counts as a use
        found = {kernel: build.kernels[kernel] for kernel, build in builds.items()}
        batch: list[Kernel] = []
        length = 0
        for kernel in [kernel for kernel in kernels if kernel not in found]:
            batch.append(kernel)
            length += length_of(kernel)
            if length >= _MODULE_INSTRUCTIONS:
                found |= self._compile(batch)
                batch, length = [], 0
        return found | self._compile(batch) if batch else found

    def _compile(self, kernels: list[Kernel]) -> dict[Kernel, Compiled]:
        module = Module(self._processor)
        for number, kernel in enumerate(kernels):
            write_kernel(module, f"kernel{number}", kernel)
        code = MachineCode(module)
        compiled = {kernel: Compiled(code.address(f"kernel{number}"), code) for number, kernel in enumerate(kernels)}
        build = _Build(compiled)
        with self._lock:
            self.compiled += len(kernels)
            self._builds.update(dict.fromkeys(kernels, build))
        self._recent.put(build, build, code.nbytes + _KEY_BYTES * sum(map(length_of, kernels)))
        return compiled


def length_of(kernel: Kernel) -> int:
    return len(kernel.body) + len(kernel.operands) + len(kernel.outputs) + len(kernel.sizes)
