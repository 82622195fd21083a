"""cuSOLVER's factorisations, in place on contiguous column-major matrices. None of them waits for the GPU."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from gradwire_proto.dtypes import DType
from gradwire_server.backends.cuda.cublas import FILL_LOWER, PREFIXES
from gradwire_server.backends.cuda.pointer import Pointer


class Cusolver:
    def __init__(
        self, binding: Any, handle: Callable[[], int], idle: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        """`binding` is `cupy.cuda.cusolver`, which sets the current stream. `handle` gives that stream's handle.

        `idle` makes a stream current on which nothing runs, so that the compiler can ask for sizes.
        """
        self._binding = binding
        self._handle = handle
        self._idle = idle
        self._idle_lock = threading.Lock()
        self._work_bytes = functools.lru_cache(maxsize=4096)(self._ask_work_bytes)

    def getrf_bytes(self, dtype: DType, n: int) -> int:
        return self._work_bytes(dtype, "getrf", n, n, 0, n)

    def getrf(self, dtype: DType, n: int, a: int, work: Pointer, swaps: int, info: int) -> None:
        self._call(dtype, "getrf", n, n, a, n, work.address, swaps, info)

    def potrf_bytes(self, dtype: DType, n: int) -> int:
        return self._work_bytes(dtype, "potrf", FILL_LOWER, n, 0, n)

    def potrf(self, dtype: DType, n: int, a: int, work: Pointer, info: int) -> None:
        """Of the lower triangle, for which others report it to be about twice as fast as for the upper."""
        self._call(dtype, "potrf", FILL_LOWER, n, a, n, work.address, work.nbytes // dtype.itemsize, info)

    def potrf_batched(self, dtype: DType, n: int, matrices: int, infos: int, count: int) -> None:
        self._call(dtype, "potrfBatched", FILL_LOWER, n, matrices, n, infos, count)

    def qr_bytes(self, dtype: DType, m: int, n: int, k: int) -> int:
        """For `geqrf` and then `orgqr`."""
        factoring = self._work_bytes(dtype, "geqrf", m, n, 0, m)
        return max(factoring, self._work_bytes(dtype, _orgqr(dtype), m, k, min(m, n), 0, m, 0))

    def geqrf(self, dtype: DType, m: int, n: int, a: int, scales: int, work: Pointer, info: int) -> None:
        self._call(dtype, "geqrf", m, n, a, m, scales, work.address, work.nbytes // dtype.itemsize, info)

    def orgqr(self, dtype: DType, shape: tuple[int, int, int], a: int, scales: int, work: Pointer, info: int) -> None:
        """Replaces the reflectors of an m×n matrix with k columns of Q, where `shape` is (m, n, k)."""
        (m, n, k), elements = shape, work.nbytes // dtype.itemsize
        self._call(dtype, _orgqr(dtype), m, k, min(m, n), a, m, scales, work.address, elements, info)

    def _ask_work_bytes(self, dtype: DType, name: str, *arguments: int) -> int:
        with self._idle_lock, self._idle():
            return max(1, int(self._call(dtype, f"{name}_bufferSize", *arguments))) * dtype.itemsize

    def _call(self, dtype: DType, name: str, *arguments: int) -> Any:
        return getattr(self._binding, PREFIXES[dtype.char] + name)(self._handle(), *arguments)


def _orgqr(dtype: DType) -> str:
    return "ungqr" if dtype.kind == "c" else "orgqr"
