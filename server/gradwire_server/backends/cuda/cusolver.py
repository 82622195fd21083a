"""LU and Cholesky factorisations in place, over cuSOLVER and cuBLAS.

CuPy's own functions either wait for the GPU or say nothing of a matrix that fails. These leave a flag for each.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire_server.backends.cuda.cublas import PREFIXES
from gradwire_server.ops.base import Stack

_FILL_UPPER = 1  # from cublas_api.h
# The batched routines are for many matrices, or small ones.
_CELLS_PER_ITEM = 1 << 16


class Cusolver:
    def __init__(self, device: Any, binding: Any, handle: Callable[[], int]) -> None:
        """`binding` is `cupy.cuda.cusolver`, which sets the current stream. `handle` gives this thread's handle."""
        self._device = device
        self._binding = binding
        self._handle = handle

    def getrf(self, a: Stack) -> Stack:
        """Factorises a contiguous stack of column-major matrices, and returns its row swaps, which count from 1."""
        count, n, _ = a.shape
        xp, address = self._device.xp, self._device.address
        swaps, info = xp.empty((count, n), np.int32), xp.empty(count, np.int32)
        if n * n <= count * _CELLS_PER_ITEM:
            pointers = self._pointers(a)
            self._device.blas.getrf_batched(a.dtype, n, address(pointers), address(swaps), address(info), count)
            return swaps
        work = xp.empty(self._call("getrf_bufferSize", a, n, n, address(a), n), a.dtype)
        for item in range(count):
            self._call("getrf", a, n, n, address(a[item]), n, address(work), address(swaps[item]), address(info[item:]))
        return swaps

    def potrf(self, a: Stack) -> Stack:
        """Factorises the lower triangles of a contiguous stack of row-major matrices, and returns the faults."""
        count, n, _ = a.shape
        xp, address = self._device.xp, self._device.address
        info = xp.zeros(count, np.int32)
        if n * n <= count * _CELLS_PER_ITEM:
            pointers = self._pointers(a)
            self._call("potrfBatched", a, _FILL_UPPER, n, address(pointers), n, address(info), count)
            return info
        work = xp.empty(self._call("potrf_bufferSize", a, _FILL_UPPER, n, address(a), n), a.dtype)
        for item in range(count):
            self._call("potrf", a, _FILL_UPPER, n, address(a[item]), n, address(work), work.size, address(info[item:]))
        return info

    def _pointers(self, a: Stack) -> Stack:
        count, n, _ = a.shape
        return self._device.xp.arange(count, dtype=np.int64) * (n * n * a.itemsize) + self._device.address(a)

    def _call(self, name: str, a: Stack, *arguments: int) -> Any:
        return getattr(self._binding, PREFIXES[a.dtype.char] + name)(self._handle(), *arguments)
