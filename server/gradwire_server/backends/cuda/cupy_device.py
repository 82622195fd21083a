"""A GPU, through CuPy."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
import numpy as np
from cupy.cuda import cublas, cusolver

from gradwire_proto.codec import DTYPE_CODES
from gradwire_proto.dtypes import Array
from gradwire_server.backends.base import DeviceError, DeviceLostError
from gradwire_server.backends.cuda.cublas import Cublas
from gradwire_server.backends.cuda.cusolver import Cusolver
from gradwire_server.backends.cuda.device import Tensor
from gradwire_server.backends.cuda.nvrtc import compile_module
from gradwire_server.backends.cuda.sources import MODULES, THREADS, Module
from gradwire_server.host import usable_cores
from gradwire_server.ops.base import Stack

# Errors after which every CUDA call in the process fails: a bad address or instruction, a failed or
# timed-out launch, uncorrectable ECC, and the like.
_STICKY = frozenset({214, 226, 700, 702, 710, *range(714, 720)})
_OUT_OF_MEMORY = frozenset({"cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY"})

# The layout of Buffer in grid.cuh.
_BUFFER = np.dtype([("data", np.uint64), ("dtype", np.int64)])


class CupyDevice:
    xp: Any = cupy

    def __init__(self, index: int) -> None:
        try:
            count = cupy.cuda.runtime.getDeviceCount()
        except cupy.cuda.runtime.CUDARuntimeError as error:
            raise DeviceError(f"CUDA finds no GPU ({error})") from None
        if index >= count:
            raise DeviceError(f"there is no cuda:{index}: CUDA finds {count} GPU(s)")
        properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.index = index
        self.name: str = properties["name"].decode()
        self.multiprocessors: int = properties["multiProcessorCount"]
        self.blas = Cublas(cublas, cupy.cuda.device.get_cublas_handle)
        self.solver = Cusolver(self, cusolver, cupy.cuda.device.get_cusolver_handle)

        architecture = 10 * properties["major"] + properties["minor"]
        with ThreadPoolExecutor(usable_cores()) as compilers:
            codes = list(compilers.map(lambda module: compile_module(module, architecture)[0], MODULES))
        self._kernels: dict[tuple[Module, str], Any] = {}
        cupy.cuda.Device(index).use()
        for module, code in zip(MODULES, codes, strict=True):
            # This is how CuPy loads its own kernels. RawModule would need a writable file.
            loaded = cupy.cuda.function.Module()
            loaded.load(code)
            self._kernels |= {(module, name): loaded.get_function(name) for name in module.kernels}

    def new_stream(self, *, urgent: bool) -> Callable[[], contextlib.AbstractContextManager[Any]]:
        device = cupy.cuda.Device(self.index)
        device.use()
        stream = cupy.cuda.Stream(non_blocking=True, priority=-1 if urgent else 0)

        @contextlib.contextmanager
        def current() -> Iterator[None]:
            device.use()
            with stream:
                yield

        return current

    def pinned(self, nbytes: int) -> Array:
        # Not from CuPy's pinned pool, which rounds sizes up to a power of two.
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        return np.frombuffer(memory, np.uint8, nbytes)

    def upload(self, target: Stack, source: Array) -> None:
        target.data.copy_from_host_async(source.ctypes.data, source.nbytes)

    def download(self, target: Array, source: Stack) -> None:
        source.data.copy_to_host_async(target.ctypes.data, target.nbytes)

    def event(self) -> Callable[[], None]:
        event = cupy.cuda.Event(disable_timing=True)
        event.record()
        wait: Callable[[], None] = event.synchronize
        return wait

    def launch(
        self, module: Module, kernel: str, blocks: int, arguments: Sequence[Tensor | int | float], shared_bytes: int = 0
    ) -> None:
        self._kernels[module, kernel]((blocks,), (THREADS,), tuple(map(_parameter, arguments)), shared_bytes)

    def memory(self) -> tuple[int, int]:
        with cupy.cuda.Device(self.index):
            free, total = cupy.cuda.runtime.memGetInfo()
            return total - free - cupy.get_default_memory_pool().free_bytes(), total

    def share(self, array: Stack) -> None:
        self.event()()

    def address(self, array: Stack) -> int:
        return int(array.data.ptr)

    def diagnose(self, error: Exception) -> Exception:
        # cuBLAS and cuSOLVER report a dead context in words of their own, so ask the runtime.
        try:
            cupy.cuda.runtime.deviceSynchronize()
        except cupy.cuda.runtime.CUDARuntimeError as state:
            if state.status in _STICKY:
                return DeviceLostError(str(state))
        status = str(error).partition(":")[0]
        if isinstance(error, MemoryError) or status in _OUT_OF_MEMORY or status.endswith("_ALLOC_FAILED"):
            # cuBLAS allocates outside CuPy's pool, which may be sitting on free memory.
            cupy.get_default_memory_pool().free_all_blocks()
            return MemoryError(str(error))
        return error


def _parameter(argument: Tensor | int | float) -> Any:
    """CuPy passes a NumPy scalar, or an array of one element, by value."""
    if isinstance(argument, Tensor):
        address = 0 if argument.array is None else argument.array.data.ptr
        return np.array([(address, DTYPE_CODES[argument.dtype])], _BUFFER)
    return np.float64(argument) if isinstance(argument, float) else np.int64(argument)
