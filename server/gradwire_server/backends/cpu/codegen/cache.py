"""Keeps the machine code of recent kernels, up to a limit in bytes."""

import threading
from collections import OrderedDict
from collections.abc import Collection
from typing import NamedTuple

from gradwire_server.backends.cpu.codegen.ir import Module
from gradwire_server.backends.cpu.codegen.jit import MachineCode
from gradwire_server.backends.cpu.codegen.loops import write_kernel
from gradwire_server.backends.cpu.codegen.processor import Processor
from gradwire_server.compiler.kernel import Kernel

# Kernels are compiled together, up to about this many instructions. That bounds LLVM's memory, and the time for which
# it holds the lock that all compilation in the process shares.
_MODULE_INSTRUCTIONS = 4000
# What Python's objects take for each instruction, operand and output of a kernel that is kept as a key.
_KEY_BYTES = 256


class Compiled(NamedTuple):
    address: int
    code: MachineCode  # the address is good for as long as this is held


class CodeCache:
    def __init__(self, processor: Processor, limit_bytes: int) -> None:
        self.compiled = 0  # how many kernels have ever been compiled
        self.nbytes = 0
        self._processor, self._limit = processor, limit_bytes
        self._kernels: dict[Kernel, Compiled] = {}
        self._modules: OrderedDict[MachineCode, list[Kernel]] = OrderedDict()  # the least recently used first
        self._lock = threading.Lock()  # never held while compiling

    def get(self, kernels: Collection[Kernel]) -> dict[Kernel, Compiled]:
        with self._lock:
            found = {kernel: compiled for kernel in kernels if (compiled := self._kernels.get(kernel))}
            for compiled in found.values():
                self._modules.move_to_end(compiled.code)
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
        with self._lock:
            self.compiled += len(kernels)
            # Another thread may have compiled some of them meanwhile.
            self._modules[code] = new = [kernel for kernel in kernels if kernel not in self._kernels]
            self._kernels.update({kernel: compiled[kernel] for kernel in new})
            self.nbytes += _cost(code, new)
            while self.nbytes > self._limit:
                oldest, evicted = self._modules.popitem(last=False)
                self.nbytes -= _cost(oldest, evicted)
                for kernel in evicted:
                    del self._kernels[kernel]
        return compiled


def length_of(kernel: Kernel) -> int:
    return len(kernel.body) + len(kernel.operands) + len(kernel.outputs) + len(kernel.sizes)


def _cost(code: MachineCode, kernels: list[Kernel]) -> int:
    return code.nbytes + _KEY_BYTES * sum(map(length_of, kernels))
