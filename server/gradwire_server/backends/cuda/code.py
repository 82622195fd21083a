"""The kernels that a device has loaded: hand-written modules for good, and generated ones up to a limit in bytes."""

import threading
import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from gradwire_proto.errors import TooLargeError
from gradwire_server.backends.cuda.device import Argument, Code, Device, Function
from gradwire_server.backends.cuda.geometry import grid_for
from gradwire_server.backends.cuda.loops import Geometry
from gradwire_server.backends.cuda.render import render, source_of
from gradwire_server.backends.cuda.sources import MODULES, Module
from gradwire_server.cache import Cache
from gradwire_server.compiler.kernel import Kernel
from gradwire_server.host import usable_cores

# The most instructions that a program's distinct kernels may have. So many take NVRTC about a minute.
MAX_INSTRUCTIONS = 100_000
_INSTRUCTIONS_PER_KERNEL = 50  # its loops take as long to compile as so many
MAX_PARAMETERS = 32_764 // 8  # CUDA's limit is in bytes
_KEY_BYTES = 256  # what Python's objects take for each instruction of a kernel that is kept as a key


class HandWritten:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._modules: dict[Module, Code] = {}

    def load_all(self) -> None:
        """Otherwise each module is compiled when it is first used."""
        with ThreadPoolExecutor(usable_cores()) as compilers:
            list(compilers.map(self._load, MODULES))

    def function(self, module: Module, name: str) -> Function:
        return (self._modules.get(module) or self._load(module)).functions[name]

    def launch_over(self, elements: int, module: Module, name: str, *arguments: Argument) -> None:
        """Launches a kernel whose threads loop over the grid."""
        function = self.function(module, name)
        self.device.launch(function, grid_for(function.wave, elements), arguments)

    def _load(self, module: Module) -> Code:
        return self._modules.setdefault(module, self.device.build(module.source))


class Compiled(NamedTuple):
    function: Function
    loops: Geometry


@dataclass(frozen=True, eq=False)
class Build:
    """Kernels that were compiled together. They are loaded and unloaded together too."""

    kernels: dict[Kernel, Compiled]
    nbytes: int


class Generated:
    def __init__(self, device: Device, limit_bytes: int) -> None:
        self.recent: Cache[Build, Build] = Cache(limit_bytes)
        self._device = device
        # A build lives for as long as it is recent, or a program has it.
        self._builds: weakref.WeakValueDictionary[Kernel, Build] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()  # never held while compiling

    def get(self, kernels: Collection[Kernel]) -> dict[Kernel, Build]:
        """The build that holds each kernel. Those that are new go into one."""
        if (length := sum(map(length_of, kernels))) > MAX_INSTRUCTIONS:
            raise TooLargeError(
                f"the function compiles to {length:,} instructions in distinct kernels, and the limit is "
                f"{MAX_INSTRUCTIONS:,}; write repeated steps as operations on whole arrays"
            )
        with self._lock:
            builds = {kernel: build for kernel in kernels if (build := self._builds.get(kernel))}
        if new := [kernel for kernel in kernels if kernel not in builds]:
            builds |= dict.fromkeys(new, self._build(new))
            with self._lock:
                self._builds.update(builds)
        for build in set(builds.values()):
            if self.recent.get(build) is None:
                self.recent.put(build, build, build.nbytes)
        return builds

    def _build(self, kernels: Sequence[Kernel]) -> Build:
        texts = [render(kernel) for kernel in kernels]
        if (parameters := max(text.parameters for text in texts)) > MAX_PARAMETERS:
            raise TooLargeError(
                f"one of the function's kernels needs {parameters:,} addresses and strides, and a GPU takes "
                f"{MAX_PARAMETERS:,}; use arrays with fewer dimensions"
            )
        code = self._device.build(source_of(texts))
        compiled = [Compiled(code.functions[text.name], text.loops) for text in texts]
        return Build(dict(zip(kernels, compiled, strict=True)), code.nbytes + _KEY_BYTES * sum(map(length_of, kernels)))


def length_of(kernel: Kernel) -> int:
    return _INSTRUCTIONS_PER_KERNEL + len(kernel.body) + len(kernel.operands) + len(kernel.outputs)
